import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import * as Metric from "effect/Metric"
import type { Lane } from "../table.js"
import { presenceOf } from "./claim.js"
import { interval, type Run } from "./database.js"
import { metrics } from "./metrics.js"

// Long enough for a service that starts beside this one to have started its own relay.
const patience = 5000
const reminderInterval = 60_000

// Lane 0 can have rows and no source yet. Its first row then names the source that would take it.
const strandedSql = ({ lane: own, table }: Lane): string => `
  SELECT coalesce(source, head ->> 'source', '') AS source
  FROM (${table.sibling("sources")} FULL JOIN (VALUES (0)) AS first (lane) USING (lane)) AS known, LATERAL (
    SELECT head, enqueued_at FROM ${table.name} WHERE lane = known.lane AND due_at IS NOT NULL ORDER BY due_at, seq LIMIT 1
  ) AS next
  WHERE lane <> ${own} AND enqueued_at < now() - ${interval(patience)} AND NOT EXISTS (
    SELECT FROM ${table.sibling("claims")} WHERE token = ${presenceOf("lane")} AND expires_at > now()
  )`

/** Waits, and then reports the table's other sources that have messages and no relay, as after a rename. */
export const reportStranded = (lane: Lane, run: Run): Effect.Effect<void, SqlError> =>
  Effect.gen(function* () {
    yield* Effect.sleep(patience)
    const stranded = yield* run<{ readonly source: string }>(strandedSql(lane))
    yield* Metric.set(metrics.strandedSources, stranded.length)
    for (const { source } of stranded) {
      const name = JSON.stringify(source || null)
      yield* Effect.logError(
        `Outbox ${lane.table.name} has messages of source ${name}, which has no relay. Run Outbox.layerRelay on Outbox.layer({ source: ${name} }) to publish them`
      )
    }
    if (stranded.length > 0) yield* Effect.sleep(reminderInterval - patience)
  })
