import { SqlClient } from "@effect/sql"
import { expect } from "@effect/vitest"
import { Context, Effect } from "effect"
import { claim, withIdempotency } from "effect-idempotency"
import * as QueueTier from "effect-idempotency/queue"
import { counter, defectOf, job, jobKey } from "../support/handlers.js"
import { entryOf, onEveryStorage, start } from "../support/scenario.js"
import { pgClient } from "../support/storages.js"

const connect = Effect.map(start(pgClient({ maxConnections: 1 })), ({ context }) =>
  Context.get(context, SqlClient.SqlClient)
)

onEveryStorage("a guard inside a transaction is a defect before the claim, and names both choices", function* (store) {
  const [a, sql, handler] = [yield* store.tapped(), yield* connect, counter()]
  const guarded = withIdempotency(handler.run, job)
  const throughTier = QueueTier.withIdempotency(() => handler.run, { subscriber: null })({ id: "m" })
  for (const call of [guarded, Effect.scoped(claim(job)), throughTier]) {
    expect(yield* defectOf(a.run(sql.withTransaction(call)))).toMatch(/PostgresStorage\.transaction.*outside/)
  }
  expect(a.link.sent).toEqual([])
  yield* a.run(guarded)
  expect(handler.runs).toBe(1)
})

onEveryStorage('an "outside" marker stands when the transaction rolls back', function* ({ worker }) {
  const [a, sql, email] = [yield* worker(), yield* connect, counter()]
  const send = withIdempotency(email.run, { ...job, transaction: "outside" })
  yield* Effect.flip(a.run(sql.withTransaction(Effect.zipRight(send, Effect.fail("rolled back")))))
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "processed" })
  yield* a.run(Effect.zipRight(sql.withTransaction(send), send))
  expect(email.runs).toBe(1)
})

onEveryStorage("a handler may open a transaction of its own", function* ({ worker }) {
  const [a, sql] = [yield* worker(), yield* connect]
  yield* a.run(withIdempotency(Effect.asVoid(sql.withTransaction(sql`SELECT 1`)), job))
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "processed" })
})
