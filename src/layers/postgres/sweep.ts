import * as Effect from "effect/Effect"
import type { Rows } from "../../compat/postgres.js"
import type { Query } from "../../sql/query.js"
import type { Table } from "../../sql/Table.js"

const batchSize = 2000
const sampledPages = 64

// SKIP LOCKED never waits, so sweepers cannot deadlock with each other or with traffic; FOR UPDATE checks the row anew.
const deleteSome = (table: Table, from: string): string => `WITH gone AS (
    DELETE FROM ${table.name} WHERE ctid = ANY (ARRAY(SELECT ctid FROM ${from} LIMIT ${batchSize} FOR UPDATE SKIP LOCKED))
    RETURNING 1
  ) SELECT count(*)::text FROM gone`

/** Deletes what has expired, a bounded batch at a time. Expired rows count as absent already: this only frees space. */
export const sweep = (query: Query, table: Table): Rows => {
  const expired = deleteSome(table, `${table.name} WHERE expires_at <= now() ORDER BY expires_at`)
  // The claim of a dead worker whose message never came back is too rare to deserve an index, so a sample finds it.
  const percent = `least(100, ${sampledPages * 100 * 8192}.0 / greatest(1, pg_relation_size('${table.name}')))`
  const lapsed = deleteSome(table, `${table.name} TABLESAMPLE SYSTEM (${percent}) WHERE lapses_at <= now()`)
  // Left to finish if the Layer closes: cancelling a statement needs another connection, and keeps its own.
  const run = (text: string): Rows => Effect.disconnect(Effect.uninterruptible(query(text)))
  const allExpired = Effect.repeat(run(expired), { while: (rows) => Number(rows[0]?.[0]) === batchSize })
  return Effect.zipRight(allExpired, run(lapsed))
}
