import type { SqlError } from "@effect/sql/SqlError"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { hasProperty, isString } from "effect/Predicate"
import { toCount } from "../core/options.js"
import type { Encoded } from "./Publisher.js"
import { Outbox } from "./service.js"
import type { Backlog } from "./Store.js"
import { type Lane, toEncoded } from "./table.js"

/** Counts a lane, by reading the whole table. */
export const backlogSql = ({ lane, table }: Lane): string => `
  SELECT count(*) FILTER (WHERE waiting)::text AS size, count(*) FILTER (WHERE NOT waiting)::text AS parked,
    greatest(0, extract(epoch FROM statement_timestamp() - min(enqueued_at) FILTER (WHERE waiting)))::text AS age
  FROM (SELECT enqueued_at, due_at IS DISTINCT FROM 'infinity' AS waiting FROM ${table.name} WHERE lane = ${lane}) AS message`

/** Reads the one row of `backlogSql`. */
export const toBacklog = (rows: ReadonlyArray<ReadonlyArray<unknown>>): Backlog => {
  const [size = 0, parked = 0, age = 0] = rows.flat().map(Number)
  return { size, age: Duration.seconds(age), parked }
}

/** Measures the outbox now. It reads every row; a running relay keeps the same figures in its metrics. */
export const backlog: Effect.Effect<Backlog, SqlError, Outbox> = Effect.flatMap(Outbox, (outbox) =>
  Effect.map(outbox.sql.unsafe(backlogSql(outbox)).values, toBacklog)
)

/** A message that the broker refused `maxAttempts` times. Later messages of its ordering key wait behind it. */
export interface Parked extends Encoded {
  /** How often the broker refused it. */
  readonly attempts: number
  /** Why it was refused last. */
  readonly error: string
  /** When it was enqueued, by the database's clock. */
  readonly enqueuedAt: Date
  /** Pass this as `after` for the next page. */
  readonly cursor: string
}

/** One page of parked messages. */
export interface Page {
  /** The most messages to give. Default: 100. */
  readonly limit?: number | undefined
  /** The `cursor` of the last message of the page before. Default: start with the oldest. */
  readonly after?: string | undefined
}

/** Lists the parked messages of the Layer's source, oldest first. */
export const listParked = (page: Page = {}): Effect.Effect<ReadonlyArray<Parked>, SqlError, Outbox> =>
  Effect.gen(function* () {
    const { lane, sql, table } = yield* Outbox
    const rows = yield* sql.unsafe(
      `SELECT seq::text AS cursor, head::text, payload, refusals::text, last_error, (extract(epoch FROM enqueued_at) * 1000)::text
       FROM ${table.name} WHERE lane = ${lane} AND due_at = 'infinity' AND seq > $1 ORDER BY seq LIMIT $2`,
      [page.after ?? "0", toCount("limit", page.limit ?? 100)]
    ).values
    return rows.map(([cursor, head, payload, refusals, error, millis]) => ({
      ...toEncoded(String(head), String(payload)),
      attempts: Number(refusals),
      error: error as string,
      enqueuedAt: new Date(Number(millis)),
      cursor: String(cursor)
    }))
  })

/** Parked messages as `listParked` gave them, or by id, or `"all"`. An id means every parked message that has it. */
export type Chosen = ReadonlyArray<Parked | string> | "all"

const isList = (chosen: unknown): boolean =>
  Array.isArray(chosen) && chosen.every((each) => isString(each) || hasProperty(each, "cursor"))

const changeParked = (change: (table: string) => string, chosen: Chosen): Effect.Effect<number, SqlError, Outbox> =>
  Effect.gen(function* () {
    const named = chosen === "all" ? [] : chosen
    if (!isList(named)) throw new TypeError(`Give an array of parked messages or of their ids, or "all"`)
    const cursors = named.flatMap((each) => (isString(each) ? [] : each.cursor))
    const { lane, relays, sql, table } = yield* Outbox
    const rows = yield* sql.unsafe(
      `WITH changed AS (
         ${change(table.name)}
         WHERE lane = ${lane} AND due_at = 'infinity'
           AND ($1 OR head ->> 'id' = ANY ($2::text[]) OR seq = ANY ($3::bigint[])) RETURNING 1
       )
       SELECT count(*)::text FROM changed`,
      [chosen === "all", named.filter(isString), cursors]
    ).values
    for (const wake of relays) wake()
    return Number(rows[0]?.[0])
  })

/** Gives parked messages a fresh set of attempts, each in its old place in its key's order. Returns how many. */
export const redrive = (chosen: Chosen): Effect.Effect<number, SqlError, Outbox> =>
  changeParked((table) => `UPDATE ${table} SET due_at = now(), failures = 0, refusals = 0`, chosen)

/** Deletes parked messages for good, which frees their ordering keys. Returns how many. */
export const discard = (chosen: Chosen): Effect.Effect<number, SqlError, Outbox> =>
  changeParked((table) => `DELETE FROM ${table}`, chosen)
