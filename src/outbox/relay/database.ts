import type { SqlClient } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Schedule from "effect/Schedule"
import { hangUp, hangUpIfReadOnly, isReadOnly } from "../../compat/hangUp.js"
import { inRelay } from "../table.js"

/**
 * Runs statements as one transaction in one round trip, and gives the rows of the last. No lock outlasts the round
 * trip, so a frozen relay blocks nobody, and PgBouncer's transaction mode is enough. The price is that values cannot
 * be parameters: they are numbers, or go through `textLiteral`.
 */
export type Run = <Result = never>(statements: string) => Effect.Effect<ReadonlyArray<Result>, SqlError>

/** Any text without NUL as SQL. In hex, no text can end the literal. */
export const textLiteral = (text: string): string =>
  `convert_from(decode('${Buffer.from(text).toString("hex")}', 'hex'), 'UTF8')`

/** Integers that came from Postgres, as an SQL array. */
export const bigints = (values: ReadonlyArray<string>): string => `'{${values.join(",")}}'::bigint[]`

/** Matches these rows. The subquery keeps the planner from estimating each element, and from changing its mind. */
export const seqIn = (rows: ReadonlyArray<{ readonly seq: string }>): string =>
  `seq = ANY ((SELECT ${bigints(rows.map((row) => row.seq))})::bigint[])`

/** An SQL interval. */
export const interval = (millis: number | string): string => `${millis} * interval '1 millisecond'`

// The rest of the pool is the application's.
const maxConnections = 3

// An outbox swings between empty and huge, so its statistics are always wrong. Each query has one index that fits.
const preamble = (timeout: number): string => `
  SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
  SET LOCAL statement_timeout = ${Math.min(timeout, 2 ** 31 - 1)};
  SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
  SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL ${inRelay} = 'on';`

// As many as a default pool can hold, so that one call gets past all of its read-only connections.
const readOnlyRetries = 10

/** Makes a `Run` that takes its own connection, so it never joins a caller's transaction. */
export const makeRun = (sql: SqlClient, timeout: number): Run => {
  const connections = Effect.unsafeMakeSemaphore(maxConnections)
  const settings = preamble(timeout)
  return <Result>(statements: string) =>
    Effect.suspend(() => {
      let abandoned = false
      let busy: Connection | undefined
      const query = Effect.flatMap(sql.reserve, (connection) => {
        if (abandoned) return Effect.succeed([])
        busy = connection
        return connection.executeRaw(settings + statements, []).pipe(
          Effect.ensuring(Effect.sync(() => (busy = undefined))),
          Effect.tapError((error) => hangUpIfReadOnly(connection, error)),
          Effect.map((results) => (results as ReadonlyArray<{ readonly rows: Array<Result> }>).at(-1)?.rows ?? [])
        )
      })
      const abandon = Effect.sync(() => {
        abandoned = true
        if (busy !== undefined) hangUp(busy)
      })
      // The query is abandoned, never interrupted: an interrupted `reserve` leaks its connection.
      return Effect.forkDaemon(Effect.uninterruptible(Effect.scoped(query))).pipe(
        Effect.flatMap(Fiber.join),
        Effect.retry({ while: isReadOnly, times: readOnlyRetries, schedule: Schedule.spaced("100 millis") }),
        connections.withPermits(1),
        Effect.interruptible,
        Effect.timeoutFail({
          duration: timeout,
          onTimeout: () => new SqlError({ cause: undefined, message: `Postgres did not answer in ${timeout} ms` })
        }),
        Effect.ensuring(abandon)
      )
    })
}
