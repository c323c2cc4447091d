import { expect } from "@effect/vitest"
import { Effect, Fiber, Layer, Schema } from "effect"
import * as ours from "effect-idempotency"
import * as Inbox from "effect-idempotency/inbox"
import * as QueueTier from "effect-idempotency/queue"
import { inject, vi } from "vitest"
import { counter, defectOf, gate, job, numbered, together } from "../support/handlers.js"
import { live, patient, start } from "../support/scenario.js"
import { pgClient, unique } from "../support/storages.js"

// Every module of the package is loaded again, as a second installed copy would be. Effect is loaded once.
vi.resetModules()
const theirs = await import("effect-idempotency")
const memory = await import("effect-idempotency/memory")
const redis = await import("effect-idempotency/redis")
const postgres = await import("effect-idempotency/postgres")

const layers = {
  memory: () => memory.layer(patient),
  redis: () => redis.layer({ url: inject("redisUrl"), keyPrefix: `${unique()}:`, ...patient }),
  postgres: () => Layer.provide(postgres.layer({ table: unique(), ...patient }), pgClient({ maxConnections: 2 }))
}

for (const [name, layer] of Object.entries(layers)) {
  live(`the guard of one copy runs once on the ${name} Layer of another`, function* () {
    expect(theirs.withIdempotency).not.toBe(ours.withIdempotency)
    const [a, handler] = [yield* start(layer()), counter()]
    const calls = together(20, (i) => (i % 2 === 0 ? ours : theirs).withIdempotency(handler.next, numbered))
    expect(yield* a.run(calls)).toEqual(Array(20).fill(1))
  })
}

live("so does its inbox", function* () {
  const [a, handler] = [yield* start(layers.postgres()), counter()]
  const onMessage = Inbox.withIdempotency(() => handler.next, { name: "inbox", success: Schema.Number })
  expect(yield* a.run(together(5, () => onMessage({ id: "m" })))).toEqual(Array(5).fill(1))
})

live("each copy sees the other's guard around it", function* () {
  const a = yield* start(layers.memory())
  const keys = Effect.all([ours.downstreamKey, theirs.downstreamKey])
  const [first, second] = yield* a.run(ours.withIdempotency(keys, { ...job, success: Schema.Array(Schema.String) }))
  expect(second).toBe(first)
  const reentrant = { ...job, key: "twice", wait: "0 millis" } as const
  const call = ours.withIdempotency(theirs.withIdempotency(Effect.void, reentrant), reentrant)
  expect(yield* defectOf(a.run(call))).toContain("would wait for itself")
})

live("each copy knows the other's errors", function* () {
  const [a, door] = [yield* start(layers.memory()), yield* gate]
  const first = yield* Effect.fork(a.run(theirs.withIdempotency(door.pass, job)))
  yield* door.reached
  const inFlight = theirs.withIdempotency(Effect.void, { ...job, wait: "0 millis" })
  const error = yield* Effect.flip(a.run(inFlight))
  expect([error instanceof ours.InFlight, error instanceof ours.KeyReused]).toEqual([true, false])
  expect([ours.isIdempotencyError(error), ours.isRetryable(error)]).toEqual([true, true])

  const outer = QueueTier.withIdempotency(() => inFlight, { subscriber: "outer", failure: Schema.Any })
  yield* Effect.flip(a.run(outer({ id: "m" })))
  yield* Effect.zipRight(door.open, Fiber.join(first))
  expect(yield* a.run(outer({ id: "m" }))).toBeUndefined()
})
