import { expect } from "@effect/vitest"
import { Effect, Schema } from "effect"
import { ResultUnavailable, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as HttpTier from "effect-idempotency/http"
import * as QueueTier from "effect-idempotency/queue"
import { counter, Declined, job } from "../support/handlers.js"
import { onTestClock } from "../support/scenario.js"

const message = { id: "m", idempotencyKey: "m" }
const tiers = {
  guard: (handler, failure) => withIdempotency(handler, { name: "outer", key: "m", failure }),
  queue: (handler, failure) => QueueTier.withIdempotency(() => handler, { subscriber: "outer", failure })(message),
  event: (handler, failure) => EventTier.withIdempotency(() => handler, { name: "outer", failure })(message),
  command: (handler, failure) =>
    CommandTier.withIdempotency(() => handler, { name: "outer", principal: null, failure })(message)
}

const inner = (options: object) =>
  Effect.asVoid(withIdempotency(Effect.succeed(1), { ...job, fingerprint: 1, success: Schema.Number, ...options }))
const anyTagged = Schema.Struct({ _tag: Schema.String })
const declining = Effect.mapError(() => new Declined({ code: "renamed" }))
const badDeploys = [
  ["ResultUnavailable", inner({ success: Schema.String }), ResultUnavailable],
  ["KeyReused", inner({ fingerprint: 2 }), anyTagged],
  ["InvalidKey", inner({ key: "" }), anyTagged],
  ["IdempotencyProblem", HttpTier.orProblem(inner({ fingerprint: 2 })), anyTagged],
  ["Declined", declining(inner({ fingerprint: 2 })), Declined],
  ["Declined", withIdempotency(declining(inner({ key: "" })), { name: "middle", key: "m" }), Declined]
] as const

for (const [tier, guard] of Object.entries(tiers)) {
  for (const [index, [_tag, broken, failure]] of badDeploys.entries()) {
    onTestClock(`${tier}: an inner guard's error is not stored as a final ${_tag} (${index})`, function* ({ worker }) {
      const a = yield* worker()
      yield* a.run(inner({}))
      expect(yield* Effect.flip(a.run(guard(broken, failure)))).toMatchObject({ _tag })
      expect(yield* a.run(guard(inner({}), failure))).toBeUndefined()
    })
  }
}

onTestClock("a final error is stored once the inner guard that failed has succeeded", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const recovers = Effect.orElse(inner({ fingerprint: 2 }), () => inner({}))
  const call = tiers.guard(Effect.all([handler.run, recovers, new Declined({ code: "no" })]), Declined)
  yield* a.run(Effect.all([inner({}), Effect.flip(call), Effect.flip(call)]))
  expect(handler.runs).toBe(1)
})
