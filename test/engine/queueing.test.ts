import { expect } from "@effect/vitest"
import { Clock, Effect, Fiber, Schema, TestClock } from "effect"
import { Storage, withIdempotency, withOutcome } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { vi } from "vitest"
import { SharedReads } from "../../src/engine/SharedReads.js"
import { counter, gate, job, jobKey, numbered, range, together } from "../support/handlers.js"
import { eventually, has, onEveryStorage, onTestClock, start, until } from "../support/scenario.js"

/** A worker on a store that takes one batch of two at a time, and four seconds for each. */
const onSlowStore = Effect.gen(function* () {
  const backend = yield* MemoryStorage.backend()
  const store = { sent: [] as Array<Storage.Operation>, delay: Effect.sleep("4 seconds") }
  const execute = (operations: ReadonlyArray<Storage.Operation>) => {
    store.sent.push(...operations)
    return Effect.map(store.delay, () => backend.execute(operations) as Array<Storage.Reply>)
  }
  const inspect = (key: string) => Effect.zipRight(store.delay, backend.inspect(key))
  const batching = { size: 2, concurrency: 1 }
  return {
    store,
    backend,
    ...(yield* start(Storage.layer(Effect.succeed({ ...backend, execute, inspect, batching }))))
  }
})

const keyed = (index: number, handler: Effect.Effect<void> = Effect.void) =>
  withIdempotency(handler, { ...job, key: `k${index}` })

const toTheEnd = <A, E>(effect: Effect.Effect<A, E>) =>
  Effect.flatMap(Effect.fork(effect), (fiber) =>
    Effect.zipRight(
      eventually(TestClock.adjust("1 second"), () => fiber.unsafePoll() !== null),
      Fiber.join(fiber)
    )
  )

onTestClock("calls and look-ups wait their turn for longer than timeout, and confirms go first", function* () {
  const [a, handler] = [yield* onSlowStore, counter()]
  yield* toTheEnd(a.run(together(12, (i) => keyed(i, handler.run))))
  expect(handler.runs).toBe(12)
  const order = a.store.sent.map(({ _tag }) => _tag)
  expect(order.indexOf("Confirm")).toBeLessThan(6)
  const entries = yield* toTheEnd(a.run(together(4, (i) => Effect.flatten(Storage.inspect(`${jobKey}${i}`)))))
  expect(entries.map(({ state }) => state)).toEqual(Array(4).fill("processed"))
})

onTestClock("once the store is silent, the whole line fails within timeout", function* () {
  const a = yield* onSlowStore
  a.store.delay = Effect.never
  const failedAt = (call) => Effect.zipRight(Effect.flip(call), Clock.currentTimeMillis)
  const calls = together(20, (i) => failedAt(i < 10 ? keyed(i) : Storage.inspect(`k${i}`)))
  expect(yield* toTheEnd(a.run(calls))).toEqual(Array(20).fill(5000))
})

onTestClock("a claim whose caller leaves while it is in line is never sent", function* () {
  const a = yield* onSlowStore
  yield* toTheEnd(Effect.timeoutOption(a.run(together(10, keyed)), "1 second"))
  yield* toTheEnd(a.close)
  expect(a.store.sent.map(({ _tag, key }) => [_tag, key])).toEqual([
    ["Claim", `${jobKey}0`],
    ["Release", `${jobKey}0`]
  ])
})

onTestClock("closing waits while confirms land, and sends no claim that is still in line", function* ({ logs }) {
  const [a, door, handler] = [yield* onSlowStore, yield* gate, counter()]
  a.store.delay = Effect.void
  yield* Effect.fork(a.run(together(20, (i) => keyed(i, Effect.zipRight(handler.run, door.pass)))))
  yield* until(() => handler.runs === 20)
  a.store.delay = Effect.sleep("4 seconds")
  yield* Effect.zipRight(door.open, TestClock.adjust("1 second"))
  const late = yield* Effect.fork(Effect.flip(a.run(keyed(99))))
  yield* Effect.zipRight(TestClock.adjust("1 second"), toTheEnd(a.close))
  const { records } = yield* a.backend.list({ prefix: "", state: undefined, cursor: undefined })
  expect(records.map(({ state }) => state)).toEqual(Array(20).fill("processed"))
  expect([yield* Fiber.join(late), logs]).toMatchObject([{ detail: "the Layer is closed" }, []])
})

onEveryStorage("a burst of duplicates shares two reads, and each gets an object of its own", function* ({ tapped }) {
  const [a, result] = [yield* tapped(), { text: "x".repeat(100_000), list: [{ n: 1 }] }]
  const call = withIdempotency(Effect.succeed(result), { ...job, success: Schema.Any })
  yield* a.run(call)
  a.link.sent.length = 0
  a.link.intercept = (_, send) => Effect.delay(send, "20 millis")
  const change = (got: typeof result) => [got.text.length, got.list[0]!.n++]
  expect(yield* a.run(together(500, () => Effect.map(call, change)))).toEqual(Array(500).fill([100_000, 1]))
  expect(a.link.sent).toHaveLength(2)
})

onTestClock("a duplicate never takes the answer of a read that began before it came", function* ({ tapped }) {
  const [a, handler, reply] = [yield* tapped(), counter(), yield* gate]
  const call = a.run(withOutcome(handler.next, numbered))
  yield* call
  a.link.intercept = (operations, send) => (has(operations, "Claim") ? Effect.zipLeft(send, reply.pass) : send)
  const early = yield* Effect.fork(call)
  yield* Effect.zipRight(reply.reached, a.run(Storage.forget(jobKey)))
  const late = yield* Effect.fork(call)
  yield* Effect.zipRight(TestClock.adjust(1), reply.open)
  expect([yield* Fiber.join(early), yield* Fiber.join(late)]).toEqual([
    { value: 1, replayed: true },
    { value: 2, replayed: false }
  ])
})

onTestClock("duplicates go on when the caller whose read they share leaves", function* ({ tapped }) {
  const [a, handler, reply] = [yield* tapped(), counter(), yield* gate]
  a.link.intercept = (_, send) => Effect.zipLeft(send, reply.pass)
  const call = a.run(withIdempotency(handler.next, numbered))
  yield* Effect.fork(a.run(keyed(0)))
  const first = yield* Effect.fork(call)
  const others = yield* Effect.forEach([1, 2, 3], () => Effect.fork(call))
  yield* Effect.all([TestClock.adjust(1), Fiber.interrupt(first), reply.open])
  expect(yield* toTheEnd(Fiber.joinAll(others))).toEqual([1, 1, 1])
})

onTestClock("duplicates that give up one after another do not each wake all the rest", function* ({ tapped }) {
  const [a, reply] = [yield* tapped(), yield* gate]
  a.link.intercept = (_, send) => Effect.zipRight(reply.pass, send)
  const asked = vi.spyOn(SharedReads.prototype, "read")
  for (let index = 0; index < 4; index++) yield* Effect.zipRight(Effect.fork(a.run(keyed(index))), TestClock.adjust(1))
  const duplicates = yield* Effect.forEach(range(200), () => Effect.fork(a.run(withIdempotency(Effect.void, job))))
  yield* TestClock.adjust(1)
  yield* Effect.forEach(duplicates, Fiber.interrupt)
  expect(asked.mock.calls.length).toBeLessThan(1000)
})

onTestClock("nor do duplicates whose handler fails at once", function* ({ tapped }) {
  const a = yield* tapped()
  a.link.intercept = (_, send) => Effect.delay(send, "1 millis")
  const asked = vi.spyOn(SharedReads.prototype, "read")
  const calls = together(100, () => Effect.flip(withIdempotency(Effect.fail("no"), job)))
  expect(yield* toTheEnd(a.run(calls))).toEqual(Array(100).fill("no"))
  expect(asked.mock.calls.length).toBeLessThan(1000)
})

onTestClock(
  "a duplicate in an outage fails, though impatient ones keep taking the lead and leaving",
  function* ({ tapped }) {
    const a = yield* tapped()
    a.link.intercept = () => Effect.never
    const call = a.run(withIdempotency(Effect.void, job))
    const impatient = Effect.all([Effect.fork(a.run(keyed(0))), Effect.fork(Effect.timeout(call, "300 millis"))])
    yield* Effect.fork(Effect.forever(Effect.zipRight(impatient, Effect.sleep("100 millis"))))
    yield* TestClock.adjust("1050 millis")
    const patient = yield* Effect.fork(Effect.flip(call))
    yield* TestClock.adjust("15 seconds")
    expect((yield* Effect.flatten(yield* Fiber.poll(patient)))._tag).toBe("StorageError")
  }
)

onEveryStorage("a result is stored as it was when its handler ended, though its confirm waits", function* ({ tapped }) {
  const [a, tally] = [yield* tapped(), { count: 0 }]
  const success = Schema.Struct({ count: Schema.Number })
  const count = Effect.sync(() => (tally.count++, tally))
  const calls = together(50, (i) => withIdempotency(count, { ...job, key: `k${i}`, success }))
  const replayed = yield* a.run(Effect.zipRight(calls, calls))
  expect(new Set(replayed.map((result) => result.count)).size).toBe(50)
})
