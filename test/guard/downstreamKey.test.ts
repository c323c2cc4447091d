import { expect } from "@effect/vitest"
import { Effect, Fiber, Schema } from "effect"
import { claim, downstreamKey, withIdempotency } from "effect-idempotency"
import { createHash } from "node:crypto"
import { defectOf, job, jobKey } from "../support/handlers.js"
import { onTestClock } from "../support/scenario.js"

const digest = (key: string) => createHash("sha256").update(key).digest("hex").slice(0, 32)
const text = { ...job, success: Schema.String }

onTestClock("it is a digest of the stored key, in every run, fork and claim", function* ({ worker }) {
  const [a, b] = [yield* worker(), yield* worker()]
  const inFork = Effect.flatMap(Effect.fork(downstreamKey), Fiber.join)
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.flip(downstreamKey), job)))).toBe(digest(jobKey))
  expect(yield* a.run(Effect.scoped(Effect.zipRight(claim(job), downstreamKey)))).toBe(digest(jobKey))
  expect(yield* b.run(withIdempotency(inFork, text))).toBe(digest(jobKey))
})

onTestClock("it belongs to the innermost guard, and to none afterwards", function* ({ worker }) {
  const a = yield* worker()
  const nested = Effect.all([downstreamKey, withIdempotency(downstreamKey, { ...text, name: "inner" }), downstreamKey])
  const keys = yield* a.run(withIdempotency(nested, { ...job, success: Schema.Array(Schema.String) }))
  expect(keys).toEqual([jobKey, "idempotency:effect:inner:k", jobKey].map(digest))
  expect(yield* defectOf(downstreamKey)).toContain("inside a guarded handler")
})

onTestClock("it is the same whether an earlier claim in the handler ran or was replayed", function* ({ worker }) {
  const a = yield* worker()
  const step = Effect.flatMap(claim({ ...job, name: "step" }), (found) =>
    found._tag === "Claimed" ? found.confirm() : Effect.void
  )
  const attempt = Effect.flip(
    a.run(withIdempotency(Effect.scoped(Effect.zipRight(step, Effect.flip(downstreamKey))), job))
  )
  expect([yield* attempt, yield* attempt]).toEqual([digest(jobKey), digest(jobKey)])
})

onTestClock("in a keyless call it is steady, but new for each call", function* ({ worker }) {
  const twice = Effect.all([downstreamKey, downstreamKey])
  const call = (yield* worker()).run(
    withIdempotency(twice, { ...job, key: null, success: Schema.Array(Schema.String) })
  )
  const keys = [...(yield* call), ...(yield* call)]
  expect(keys.join("")).toMatch(/^([0-9a-f]{32})\1(?!\1)([0-9a-f]{32})\2$/)
})
