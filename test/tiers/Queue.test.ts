import { expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, pipe, Schema } from "effect"
import { InvalidKey, withIdempotency } from "effect-idempotency"
import * as QueueTier from "effect-idempotency/queue"
import { counter, Declined, defectOf, gate, job, range } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock, until } from "../support/scenario.js"

const nothing = () => Effect.void

onEveryStorage("a message runs once for each subscriber, source and id", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const billing = QueueTier.withIdempotency(() => handler.next, { subscriber: "billing", success: Schema.Number })
  const audit = pipe(() => handler.next, QueueTier.withIdempotency({ subscriber: "audit", success: Schema.Number }))
  const all = [
    billing({ id: "1" }),
    audit({ id: "1" }),
    billing({ id: "2" }),
    billing({ id: "1", source: "shop" }),
    billing({ id: "1", source: "app" })
  ]
  expect(yield* a.run(Effect.all([...all, ...all, billing({}), billing({})]))).toEqual([
    1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 6, 7
  ])
  expect(yield* a.run(entryOf(billing.keyOf({ id: "1", source: "shop" })))).toMatchObject({ outcome: { value: 4 } })
})

it("keyOf gives the documented keys", () => {
  const keyOf = (options: object, message: object) =>
    QueueTier.withIdempotency(nothing, { subscriber: "billing", ...options }).keyOf(message)
  expect(keyOf({}, { id: "m-1" })).toBe("idempotency:queue:billing:m-1")
  expect(keyOf({ subscriber: null }, { id: "m-1" })).toBe("idempotency:queue:m-1")
  expect(keyOf({}, { id: "m-1", source: "shop" })).toBe("idempotency:queue:billing:shop:m-1")
  expect(keyOf({ subscriber: null }, { id: "m-1", source: "shop" })).toBe("idempotency:queue::shop:m-1")
  expect(keyOf({ source: null }, { id: "m-1", source: "shop" })).toBe("idempotency:queue:billing:m-1")
  expect(keyOf({ key: () => "a:b", source: () => "urn:x" }, {})).toBe("idempotency:queue:billing:urn%3Ax:a%3Ab")
  expect(keyOf({}, { source: "shop" })).toBeUndefined()
  expect(() => keyOf({}, { id: "" })).toThrow(InvalidKey)
})

it("bad options throw when the consumer is made", () => {
  expect(() => QueueTier.withIdempotency(nothing, {} as never)).toThrow("subscriber is missing")
  expect(() => QueueTier.withIdempotency(nothing, { subscriber: "s", wait: 5 as never })).toThrow("wait must be")
  expect(() => QueueTier.withIdempotency(nothing, { subscriber: "s", transaction: "inside" as never })).toThrow(
    "transaction must be"
  )
  expect(() => QueueTier.withIdempotency(nothing, { subscriber: "s", key: "id" as never })).toThrow("key must be")
  expect(() => QueueTier.batch(nothing, { subscriber: "s", concurrency: 0 })).toThrow("concurrency must be")
})

onTestClock("a bad id or source fails that message, and a handler that throws releases", function* ({ worker }) {
  const a = yield* worker()
  const handle = QueueTier.withIdempotency((): Effect.Effect<void> => JSON.parse("{"), { subscriber: "s" })
  expect(yield* Effect.flip(a.run(handle({ id: 7 })))).toMatchObject({ _tag: "InvalidKey", part: "key" })
  expect(yield* Effect.flip(a.run(handle({ id: "1", source: {} })))).toMatchObject({
    _tag: "InvalidKey",
    part: "source"
  })
  expect(yield* defectOf(a.run(handle({ id: "1" })))).toContain("JSON")
  expect(yield* a.run(entryOf(handle.keyOf({ id: "1" })))).toBeUndefined()
})

onTestClock("a message is fingerprinted only on request", function* ({ worker }) {
  const a = yield* worker()
  const [first, changed] = [
    { id: "1", total: 1 },
    { id: "1", total: 2 }
  ]
  yield* a.run(Effect.forEach([first, changed], QueueTier.withIdempotency(nothing, { subscriber: "lax" })))
  const strict = QueueTier.withIdempotency(nothing, {
    subscriber: "strict",
    fingerprint: (message: typeof first) => message.total
  })
  expect(yield* Effect.flip(a.run(Effect.forEach([first, first, changed], strict)))).toMatchObject({
    _tag: "KeyReused"
  })
})

onEveryStorage("batch gives each message's outcome, and a redelivery runs only what failed", function* ({ worker }) {
  const [a, ran] = [yield* worker(), [] as Array<string>]
  const ends = {
    busy: Effect.fail("busy"),
    bug: Effect.die("bug"),
    declined: Effect.fail(new Declined({ code: "51" }))
  }
  const handle = QueueTier.batch(
    ({ id }: { id: string }) => (ran.push(id), ends[id as keyof typeof ends] ?? Effect.succeed(id)),
    { subscriber: "s", success: Schema.String, failure: Declined }
  )
  const messages = ["a", "busy", "a", "bug", "declined", "", "b"].map((id) => ({ id }))
  const expected = ["a", "busy", "a", "bug", { code: "51" }, { _tag: "InvalidKey" }, "b"]
  for (const delivery of [messages, new Set(messages)]) {
    const exits = yield* a.run(handle(delivery))
    expect(exits.map(Exit.isSuccess)).toEqual([true, false, true, false, false, false, true])
    expect(exits.map((exit) => Exit.getOrElse(exit, (cause) => cause.error ?? cause.defect))).toMatchObject(expected)
  }
  expect(ran.sort()).toEqual(["a", "b", "bug", "bug", "busy", "busy", "declined"])
  expect([yield* a.run(handle([])), handle.keyOf({ id: "a" })]).toEqual([[], "idempotency:queue:s:a"])
})

for (const [concurrency, expected] of [
  [undefined, 64],
  [3, 3]
] as const) {
  onTestClock(`batch runs ${expected} handlers at once`, function* ({ worker }) {
    const [a, handler, door] = [yield* worker(), counter(), yield* gate]
    const handle = QueueTier.batch(() => Effect.zipRight(handler.run, door.pass), { subscriber: "s", concurrency })
    const exits = yield* Effect.fork(a.run(handle(range(100).map((i) => ({ id: `m${i}` })))))
    yield* Effect.zipRight(
      until(() => handler.runs >= expected),
      Effect.repeatN(Effect.yieldNow(), 100)
    )
    expect(handler.runs).toBe(expected)
    yield* door.open
    expect((yield* Fiber.join(exits)).filter(Exit.isSuccess)).toHaveLength(100)
  })
}

onEveryStorage("unsafeDropInFlight succeeds for a duplicate in flight, without running it", function* ({ worker }) {
  const [a, b, handler, door] = [yield* worker(), yield* worker(), counter(), yield* gate]
  const handle = QueueTier.withIdempotency(() => Effect.zipRight(handler.run, door.pass), {
    subscriber: "s",
    unsafeDropInFlight: true
  })
  yield* Effect.fork(a.run(handle({ id: "1" })))
  yield* Effect.all([door.reached, a.run(handle({ id: "1" })), b.run(handle({ id: "1" }))])
  expect([handler.runs, yield* a.run(entryOf(handle.keyOf({ id: "1" })))]).toMatchObject([1, { state: "inFlight" }])
})

onTestClock("unsafeDropInFlight does not swallow an inner guard's InFlight", function* ({ worker }) {
  const [a, door] = [yield* worker({ wait: "0 millis" }), yield* gate]
  const inner = withIdempotency(door.pass, job)
  yield* Effect.zipRight(Effect.fork(a.run(inner)), door.reached)
  const handle = QueueTier.withIdempotency(() => inner, { subscriber: "s", unsafeDropInFlight: true })
  expect(yield* Effect.flip(a.run(handle({ id: "1" })))).toMatchObject({ _tag: "InFlight" })
})
