import type { SqlError } from "@effect/sql/SqlError"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import { type Row, type Rows, withSqlState } from "../../compat/postgres.js"
import { type Backend, maxReplyBytes, type Operation, Reply, type StoredRecord } from "../../core/Backend.js"
import { failed } from "../../core/failure.js"
import { arrayLiteral, type Query } from "../../sql/query.js"
import type { Table } from "../../sql/Table.js"
import { columnsOf, toReplies, withinReplyLimit } from "./apply.js"
import { isLive, lockOf } from "./schema.js"

type Execute = (operations: ReadonlyArray<Operation>) => Effect.Effect<ReadonlyArray<Reply>, SqlError>

/** Two batches keep the server busy while one waits for its commit to flush. */
export const batchesUnderWay = 2

const pageSize = 500

/** A lock timeout, deadlock or serialization failure: nothing was written, and a moment later it can be. */
export const isContention = (error: SqlError): boolean => withSqlState(error, "55P03", "40P01", "40001") !== undefined
/** Bad data, a constraint or a size limit: the fault of one operation, not of the server. */
const isBadOperation = (error: SqlError): boolean => withSqlState(error, "22", "23", "54") !== undefined
/** It happens only above READ COMMITTED. */
const isSerializationFailure = (error: SqlError): boolean => withSqlState(error, "40001") !== undefined

const tooLarge = "too large"
const unlessTooLarge = (call: string): string =>
  `SELECT unnest(CASE WHEN pg_column_size(lines) > ${2 * maxReplyBytes} THEN '{${tooLarge}}' ELSE lines END) FROM ${call} AS lines`

const epochMillis = (time: string): string => `floor(extract(epoch FROM ${time}) * 1000)::text`
const stateOfRow =
  "CASE WHEN r.format <> 1 THEN 'unreadable' WHEN r.outcome IS NULL THEN 'inFlight' ELSE 'processed' END"
const recordColumns = `r.key, ${stateOfRow}, ${epochMillis("r.since")}, ${epochMillis("coalesce(r.lapses_at, r.expires_at)")}, r.holder, r.fingerprint, CASE r.format WHEN 1 THEN r.outcome END`

const toStored = ([key, state, since, expiresAt, holder, fingerprint, outcome]: Row): StoredRecord => ({
  key: key!,
  state: state as StoredRecord["state"],
  since: since == null ? undefined : Number(since),
  expiresAt: expiresAt == null ? undefined : Number(expiresAt),
  holder: holder ?? undefined,
  fingerprint: fingerprint ?? undefined,
  outcome: outcome ?? undefined
})

export const makeBackend = (query: Query, table: Table): Backend => {
  // Above READ COMMITTED, batches of different keys conflict. Setting the level means doing without parameters, which
  // is slower, so it waits for the first conflict.
  let mustSetIsolation = false
  const applyWith = (operations: ReadonlyArray<Operation>, select: (call: string) => string): Rows => {
    const columns = columnsOf(operations)
    const text = (args: string): string => select(`${table.sibling("apply")}(${args})`)
    return mustSetIsolation
      ? query(text(columns.map(arrayLiteral).join(", ")))
      : query(text("$1, $2, $3, $4, $5, $6"), columns)
  }

  // `withinReplyLimit` would slow every batch. So it is used only to ask again, after a reply that was far too large.
  const apply = (operations: ReadonlyArray<Operation>): Rows =>
    operations.length === 1
      ? applyWith(operations, (call) => `SELECT unnest(${call})`)
      : Effect.flatMap(applyWith(operations, unlessTooLarge), (rows) =>
          rows[0]?.[0] === tooLarge
            ? applyWith(operations, (call) => withinReplyLimit(`unnest(${call})`))
            : Effect.succeed(rows)
        )

  const execute: Execute = (operations) =>
    Effect.suspend(() => {
      const hasSetIsolation = mustSetIsolation
      return Effect.matchEffect(apply(operations), {
        onSuccess: (rows) => Effect.succeed(toReplies(operations, rows)),
        onFailure: (error) => {
          if (isSerializationFailure(error) && !hasSetIsolation) {
            mustSetIsolation = true
            return execute(operations)
          }
          if (!isContention(error) && !isBadOperation(error)) return Effect.fail(error)
          if (operations.length === 1) return Effect.succeed([isContention(error) ? Reply.locked : failed(error)])
          return isContention(error) ? aroundLocks(operations) : inHalves(operations)
        }
      })
    })

  const lockedRowsText = `SELECT key FROM ${table.name} WHERE key = ANY ($1)
    EXCEPT SELECT key FROM (SELECT key FROM ${table.name} WHERE key = ANY ($1) FOR UPDATE SKIP LOCKED) free`

  const aroundLocks: Execute = (operations) =>
    Effect.gen(function* () {
      const rows = yield* query(lockedRowsText, [operations.map((operation) => operation.key)]).pipe(
        Effect.catchIf(isContention, () => Effect.succeed([]))
      )
      if (rows.length === 0) return yield* inHalves(operations)
      const locked = new Set(rows.map((row) => row[0]))
      const replies = (yield* execute(operations.filter((operation) => !locked.has(operation.key)))).values()
      return operations.map((operation) => (locked.has(operation.key) ? Reply.locked : replies.next().value!))
    })

  // Halving finds the operation to blame, and lets the rest through.
  const inHalves: Execute = (operations) => {
    const middle = operations.length >> 1
    return Effect.map(Effect.forEach([operations.slice(0, middle), operations.slice(middle)], execute), Arr.flatten)
  }

  // A claim in the guard's own transaction is invisible until it commits, but its lock is not.
  const inspectText = `SELECT ${recordColumns} FROM ${table.name} r WHERE r.key = $1 AND ${isLive("now()")}
    UNION ALL
    SELECT $1, 'inFlight', ${epochMillis("a.xact_start")}, NULL,
      concat('the transaction of Postgres backend ', l.pid, ' (', concat_ws(', ', a.application_name, host(a.client_addr)), ')'), NULL, NULL
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND l.granted AND a.datname = current_database()
      AND (l.classid::bigint << 32 | l.objid::bigint) = ${lockOf(table, "$1")}
    LIMIT 1`

  // A page is cut before its rows are filtered, so that each statement does bounded work. A last row gives the cursor.
  const listText = `WITH page AS MATERIALIZED (
      SELECT *, coalesce(sum(octet_length(outcome)) FILTER (WHERE wanted)
        OVER (ORDER BY key ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) <= ${maxReplyBytes} AS fits
      FROM (
        SELECT *, starts_with(r.key, $1) AND ${isLive("now()")} AND ($3::text IS NULL OR ${stateOfRow} = $3) AS wanted
        FROM ${table.name} r WHERE key >= $1 AND key > $2 ORDER BY key LIMIT $4
      ) AS next
    )
    SELECT ${recordColumns} FROM page r WHERE wanted AND fits
    UNION ALL
    SELECT max(key) FILTER (WHERE fits), NULL, NULL, NULL, NULL, NULL, NULL FROM page
    HAVING NOT bool_and(fits) OR count(*) = $4 AND starts_with(max(key), $1)`

  const forgetText = `WITH found AS (
      SELECT r.key, ${isLive("now()")} AS live, r.outcome IS NULL AND r.format = 1 AND NOT $2 AS refused
      FROM ${table.name} r WHERE r.key = $1 FOR UPDATE
    ), deleted AS (
      DELETE FROM ${table.name} r USING found WHERE r.key = found.key AND NOT (live AND refused)
    )
    SELECT CASE WHEN NOT live THEN 'absent' WHEN refused THEN 'inFlight' ELSE 'forgotten' END FROM found`

  const inspect: Backend["inspect"] = (key) =>
    Effect.map(query(inspectText, [key]), (rows) => rows[0] && toStored(rows[0]))

  return {
    execute,
    // Each write takes an advisory lock, and Postgres budgets 64 of them for a connection.
    batching: { size: 128, concurrency: batchesUnderWay },
    inspect,
    list: ({ cursor = "", prefix, state }) =>
      Effect.map(
        query(listText, [prefix, cursor, state ?? null, state === "inFlight" ? pageSize * 20 : pageSize]),
        (rows) => ({
          records: rows.filter((row) => row[1] !== null).map(toStored),
          cursor: rows.find((row) => row[1] === null)?.[0] ?? undefined
        })
      ),
    forget: (key, force) =>
      Effect.gen(function* () {
        const record = yield* inspect(key)
        // No expiry marks a claim in an open transaction, which only the end of its connection can free.
        if (record?.state === "inFlight" && record.expiresAt === undefined) return "inFlight"
        const rows = yield* Effect.retry(query(forgetText, [key, force]), { while: isSerializationFailure, times: 5 })
        return (rows[0]?.[0] ?? "absent") as "absent" | "inFlight" | "forgotten"
      })
  }
}
