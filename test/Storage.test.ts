import { expect } from "@effect/vitest"
import { Effect, Fiber, Option, Stream, TestClock } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { hostname } from "node:os"
import { counter, Declined, gate, job, jobKey, numbered, range, together } from "./support/handlers.js"
import { entryOf, onEveryStorage, onTestClock, reaches, start } from "./support/scenario.js"

const keysOf = (filter?: Parameters<typeof Storage.list>[0]) =>
  Effect.map(Stream.runCollect(Storage.list(filter)), (entries) =>
    [...new Set(Array.from(entries, ({ key }) => key))].sort()
  )

onEveryStorage("inspect says who holds a key, since when, and what it came to", function* ({ worker }) {
  const [a, b, door] = [yield* worker({ holder: "pod|7 'é'" }), yield* worker(), yield* gate]
  expect(yield* b.run(Effect.all([Storage.inspect(jobKey), Storage.inspect(undefined)]))).toEqual([
    Option.none(),
    Option.none()
  ])
  const before = Date.now()
  const options = { ...numbered, fingerprint: 1, claimTtl: "1 hour", retention: "2 hours" } as const
  const call = yield* Effect.fork(a.run(withIdempotency(Effect.as(door.pass, 7), options)))
  yield* door.reached
  const held = (yield* b.run(entryOf(jobKey)))!
  expect(held).toMatchObject({
    key: jobKey,
    state: "inFlight",
    holder: "pod|7 'é'",
    outcome: undefined,
    fingerprint: expect.any(String)
  })
  yield* Effect.zipRight(door.open, Fiber.join(call))
  const done = (yield* b.run(entryOf(jobKey)))!
  expect(done).toMatchObject({
    state: "processed",
    holder: undefined,
    fingerprint: held.fingerprint,
    outcome: { _tag: "Success", value: 7 }
  })
  const hoursFromStart = (time: Date | undefined) => Math.round((time!.getTime() - before) / 3_600_000) + 0
  expect([held.since, held.expiresAt, done.since, done.expiresAt].map(hoursFromStart)).toEqual([0, 1, 0, 2])
})

onTestClock("the holder is this host and process, and a final error shows as JSON", function* ({ worker }) {
  const a = yield* worker()
  const handler = Effect.flatMap(entryOf(jobKey), (entry) => new Declined({ code: entry!.holder! }))
  yield* Effect.flip(a.run(withIdempotency(handler, { ...job, failure: Declined })))
  const value = { _tag: "Declined", code: `${hostname()}:${process.pid}` }
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ outcome: { _tag: "Failure", value } })
})

onEveryStorage("list gives every live record under a prefix, over many pages", function* ({ worker }) {
  const [a, door] = [yield* worker(), yield* gate]
  yield* a.run(together(1100, (i) => withIdempotency(Effect.void, { name: "bulk", key: `k${i}` })))
  yield* a.run(withIdempotency(Effect.void, { name: "bulky", key: "k" }))
  yield* a.run(withIdempotency(Effect.void, { name: "bulk", key: "gone", retention: "1 millis" }))
  yield* a.run(reaches("idempotency:effect:bulk:gone", undefined))
  yield* Effect.fork(a.run(withIdempotency(door.pass, { name: "bulk", key: "slow" })))
  yield* door.reached
  const prefix = "idempotency:effect:bulk:"
  expect(yield* a.run(keysOf({ prefix, state: "processed" }))).toEqual(
    range(1100)
      .map((i) => `${prefix}k${i}`)
      .sort()
  )
  expect(yield* a.run(keysOf({ prefix, state: "inFlight" }))).toEqual([`${prefix}slow`])
  expect(yield* a.run(keysOf())).toHaveLength(1102)
})

onEveryStorage("a prefix is text, not a pattern", function* ({ worker }) {
  const [a, keys] = [yield* worker(), ["a*", "a?", "a[b]", "a_", "a\\", "ab", "aé"]]
  yield* a.run(Effect.forEach(keys, (key) => withIdempotency(Effect.void, { name: null, key })))
  for (const prefix of keys.map((key) => `idempotency:effect:${key}`))
    expect(yield* a.run(keysOf({ prefix }))).toEqual([prefix])
  expect(yield* a.run(keysOf({ prefix: "idempotency:effect:%" }))).toEqual([])
})

onEveryStorage("forget lets a processed key run again", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const call = withIdempotency(handler.next, numbered)
  const steps = [call, Storage.forget(jobKey), Storage.forget(jobKey), Storage.forget(undefined), call]
  expect(yield* a.run(Effect.all(steps))).toEqual([1, true, false, false, 2])
})

onEveryStorage("forget refuses a live claim unless forced, which stops a handler in this process", function* (store) {
  const [a, b, door] = [yield* store.worker(), yield* store.worker(), yield* gate]
  const call = yield* Effect.fork(Effect.flip(a.run(withIdempotency(door.pass, job))))
  yield* door.reached
  expect(yield* Effect.flip(b.run(Storage.forget(jobKey)))).toMatchObject({
    _tag: "InFlight",
    key: jobKey,
    message: expect.stringContaining("force: true")
  })
  expect(yield* b.run(entryOf(jobKey))).toMatchObject({ state: "inFlight" })
  expect(yield* a.run(Storage.forget(jobKey, { force: true }))).toBe(true)
  expect(yield* Fiber.join(call)).toMatchObject({ _tag: "ClaimLost", reason: "taken" })
  expect(yield* b.run(withIdempotency(Effect.succeed(2), numbered))).toBe(2)
})

onTestClock("an operator's question that fails, throws or hangs is a StorageError", function* () {
  const broken = {
    ...(yield* MemoryStorage.backend()),
    inspect: () => Effect.never,
    list: () => Effect.fail(new Error("down")),
    forget: () => {
      throw new Error("bug")
    }
  }
  const a = yield* start(Storage.layer(Effect.succeed(broken)))
  const asking = yield* Effect.fork(
    a.run(Effect.forEach([keysOf(), Storage.forget("k"), Storage.inspect("k")], Effect.flip))
  )
  yield* TestClock.adjust("5 seconds")
  expect(yield* Fiber.join(asking)).toMatchObject([
    { _tag: "StorageError", operation: "list", detail: "down" },
    { _tag: "StorageError", operation: "forget", detail: "bug" },
    { _tag: "StorageError", operation: "inspect", detail: "no answer within 5000 ms" }
  ])
})
