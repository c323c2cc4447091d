import { expect, it } from "@effect/vitest"
import { Effect, Either, Schema } from "effect"
import { Envelope } from "effect-idempotency"
import * as QueueTier from "effect-idempotency/queue"
import { counter } from "./support/handlers.js"
import { onTestClock } from "./support/scenario.js"

const Wire = Schema.parseJson(Envelope.schema(Schema.Struct({ at: Schema.Date })))

it.effect("each envelope gets a UUIDv7 of its own, in the order of making", () =>
  Effect.gen(function* () {
    const ids = (yield* Effect.replicateEffect(Envelope.make("x"), 2000)).map(({ id }) => id)
    expect(ids[0]).toMatch(/^[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/)
    expect([...new Set(ids)].sort()).toEqual(ids)
  })
)

it.effect("another envelope, given as metadata, lends neither its id nor its payload", () =>
  Effect.gen(function* () {
    const cause = yield* Envelope.make("first", { correlationId: "c" })
    const next = yield* Envelope.make("second", cause)
    expect(next).toEqual({ id: expect.not.stringContaining(cause.id), payload: "second", correlationId: "c" })
  })
)

onTestClock("an envelope keeps its identity over the wire, so a resend is a duplicate", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const metadata = { source: "s", topic: "t", orderingKey: "o", correlationId: "c", causationId: "d", traceparent: "p" }
  const sent = yield* Envelope.make({ at: new Date(5) }, metadata)
  const received = Schema.decodeSync(Wire)(Schema.encodeSync(Wire)(sent))
  expect(received).toEqual({ ...metadata, id: sent.id, payload: { at: new Date(5) } })
  yield* a.run(
    Effect.forEach(
      [sent, received],
      QueueTier.withIdempotency(() => handler.run, { subscriber: "s" })
    )
  )
  expect(handler.runs).toBe(1)
})

it("the Schema takes any id, but not none", () => {
  const accepts = (id: unknown) =>
    Either.isRight(Schema.decodeEither(Wire)(JSON.stringify({ id, payload: { at: new Date(0) } })))
  expect(["evt_1", "", undefined, 7].map(accepts)).toEqual([true, false, false, false])
})
