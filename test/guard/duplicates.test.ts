import { expect } from "@effect/vitest"
import { Cause, Duration, Effect, Exit, Fiber, Schema, Stream, TestClock } from "effect"
import { Storage, withIdempotency, withOutcome } from "effect-idempotency"
import { counter, defectOf, gate, job, jobKey, numbered, together } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock, reaches, until } from "../support/scenario.js"

onEveryStorage("a processed key is replayed, in either call form and on any worker", function* ({ worker }) {
  const [a, b, handler] = [yield* worker(), yield* worker(), counter()]
  expect(yield* a.run(withOutcome(handler.next, numbered))).toEqual({ value: 1, replayed: false })
  expect(yield* b.run(entryOf(jobKey))).toMatchObject({ state: "processed" })
  expect(yield* b.run(handler.next.pipe(withOutcome(numbered)))).toEqual({ value: 1, replayed: true })
  expect(yield* a.run(handler.next.pipe(withIdempotency(numbered)))).toBe(1)
  expect(yield* a.run(withIdempotency(handler.next, { ...numbered, key: Effect.succeed("k") }))).toBe(1)
  expect(handler.runs).toBe(1)
})

onEveryStorage("each name and each key runs once", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const calls = [numbered, { ...numbered, name: "other" }, { ...numbered, name: null }, { ...numbered, key: "K" }]
  const all = a.run(Effect.forEach(calls, (options) => withIdempotency(handler.next, options)))
  expect([yield* all, yield* all]).toEqual(Array(2).fill([1, 2, 3, 4]))
  expect(yield* a.run(entryOf("idempotency:effect:k"))).toMatchObject({ outcome: { value: 3 } })
})

onEveryStorage("one key 100 times at once runs once, and once more when its record has expired", function* (store) {
  const workers = [yield* store.worker(), yield* store.worker(), yield* store.worker()]
  const handler = counter()
  const burst = (key: string) =>
    together(100, (i) => workers[i % 3]!.run(withIdempotency(Effect.delay(handler.next, 5), { ...numbered, key })))
  expect(new Set(yield* burst("fresh"))).toEqual(new Set([1]))

  yield* workers[0]!.run(withIdempotency(handler.next, { ...numbered, retention: "40 millis" }))
  // Bursts follow each other across the moment of expiry.
  const seen = new Set<number>()
  while (!seen.has(3)) for (const value of yield* Effect.delay(burst("k"), 1)) seen.add(value)
  expect(new Set(yield* burst("k"))).toEqual(new Set([3]))
  expect(handler.runs).toBe(3)
})

onEveryStorage("a refused duplicate leaves the claim alone, and a waiting one gets the result", function* (store) {
  const [a, b, handler, door] = [yield* store.worker(), yield* store.tapped(), counter(), yield* gate]
  const first = yield* Effect.fork(a.run(withIdempotency(Effect.zipLeft(handler.next, door.pass), numbered)))
  yield* door.reached
  for (const rival of [b, a, b]) {
    const error = yield* Effect.flip(rival.run(withIdempotency(handler.next, { ...numbered, wait: "0 millis" })))
    expect(error).toMatchObject({ _tag: "InFlight", key: jobKey, handlerRan: false, next: "retry" })
  }
  const waiting = yield* Effect.fork(b.run(withOutcome(handler.next, numbered)))
  yield* until(() => b.link.sent.length >= 4)
  yield* door.open
  expect(yield* Fiber.join(waiting)).toEqual({ value: 1, replayed: true })
  expect([yield* Fiber.join(first), handler.runs]).toEqual([1, 1])
})

onEveryStorage("when the first run fails nobody has acked, and one waiter runs", function* (store) {
  const [a, b, handler, door] = [yield* store.worker(), yield* store.tapped(), counter(), yield* gate]
  const first = yield* Effect.fork(a.run(withIdempotency(Effect.zipRight(door.pass, Effect.fail("busy")), numbered)))
  yield* door.reached
  let acks = 0
  const duplicate = Effect.tap(withOutcome(handler.next, numbered), () => acks++)
  const waiting = yield* Effect.fork(together(20, (i) => (i % 2 === 0 ? a : b).run(duplicate)))
  yield* until(() => b.link.sent.length > 11)
  expect(acks).toBe(0)
  yield* door.open
  expect(yield* Effect.flip(Fiber.join(first))).toBe("busy")
  expect((yield* Fiber.join(waiting)).filter(({ replayed }) => !replayed)).toHaveLength(1)
  expect([handler.runs, acks]).toEqual([1, 20])
})

onEveryStorage("a failure, a defect or an interruption releases, and comes out unchanged", function* ({ worker }) {
  const [a, b, handler] = [yield* worker(), yield* worker({ wait: "0 millis" }), counter()]
  const both = Cause.parallel(Cause.fail("busy"), Cause.die("bug"))
  for (const cause of [Cause.fail("busy"), Cause.die("bug"), both]) {
    const exit = yield* Effect.exit(a.run(withIdempotency(Effect.failCause(cause), job)))
    expect(exit).toEqual(Exit.failCause(cause))
    expect(yield* b.run(entryOf(jobKey))).toBeUndefined()
  }
  expect(Exit.isInterrupted(yield* Effect.exit(a.run(withIdempotency(Effect.interrupt, job))))).toBe(true)
  expect(yield* b.run(withIdempotency(handler.next, numbered))).toBe(1)
})

onEveryStorage("messages without a key all run, and storage is not touched", function* ({ tapped }) {
  const [a, handler] = [yield* tapped(), counter()]
  for (const key of [undefined, undefined, null, Effect.succeed(null)]) {
    expect(yield* a.run(withOutcome(handler.next, { ...numbered, key }))).toMatchObject({ replayed: false })
  }
  const failed = withIdempotency(Effect.fail("no"), { ...job, key: null, failure: Schema.String })
  expect(yield* Effect.flip(a.run(failed))).toBe("no")
  expect([handler.runs, a.link.sent]).toEqual([4, []])
  expect(yield* a.run(Stream.runCount(Storage.list()))).toBe(0)
})

onEveryStorage("one key with another input is KeyReused, during the first run and after it", function* ({ worker }) {
  const [a, b, handler, door] = [yield* worker(), yield* worker(), counter(), yield* gate]
  const pay = (fingerprint: unknown) =>
    withIdempotency(Effect.zipLeft(handler.next, door.pass), { ...numbered, fingerprint })
  const refusedEverywhere = Effect.forEach([a, b], (on) =>
    Effect.map(Effect.flip(on.run(pay({ amount: 2, to: "x" }))), (error) =>
      expect(error).toMatchObject({ _tag: "KeyReused", key: jobKey, handlerRan: false, next: "dead-letter" })
    )
  )
  const first = yield* Effect.fork(a.run(pay({ amount: 1, to: "x" })))
  yield* door.reached
  yield* refusedEverywhere
  yield* Effect.zipRight(door.open, Fiber.join(first))
  yield* refusedEverywhere
  expect([yield* b.run(pay({ to: "x", amount: 1 })), yield* b.run(pay(undefined)), handler.runs]).toEqual([1, 1, 1])
})

onEveryStorage("a fingerprint binds only a run that had one and counted", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  yield* Effect.flip(a.run(withIdempotency(Effect.fail("busy"), { ...job, fingerprint: 1 })))
  yield* a.run(withIdempotency(handler.run, job))
  yield* a.run(withIdempotency(handler.run, { ...job, fingerprint: 2 }))
  expect(handler.runs).toBe(1)
})

onEveryStorage("a key deduplicates for its retention, which by default is for ever", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  yield* a.run(withIdempotency(handler.next, { ...numbered, retention: "20 millis" }))
  yield* a.run(reaches(jobKey, undefined))
  expect(yield* a.run(withIdempotency(handler.next, numbered))).toBe(2)
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "processed", expiresAt: undefined })
})

onTestClock("a duplicate waits 10 seconds, then gets InFlight with a moment to retry", function* ({ worker }) {
  const [a, b, door] = [yield* worker(), yield* worker(), yield* gate]
  yield* Effect.fork(a.run(withIdempotency(door.pass, job)))
  yield* door.reached
  const waiting = yield* Effect.forEach([a, b], (on) =>
    Effect.fork(Effect.flip(on.run(withIdempotency(Effect.void, job))))
  )
  yield* TestClock.adjust(9_999)
  expect(waiting.map((fiber) => fiber.unsafePoll())).toEqual([null, null])
  yield* TestClock.adjust(1)
  for (const error of yield* Fiber.joinAll(waiting)) {
    expect(error).toMatchObject({ _tag: "InFlight", retryAfter: Duration.seconds(10) })
  }
})

onTestClock("a thousand waiting duplicates ask storage no more often than one", function* ({ tapped, worker }) {
  const [a, b, door] = [yield* worker(), yield* tapped(), yield* gate]
  yield* Effect.fork(a.run(withIdempotency(door.pass, job)))
  yield* door.reached
  const waiting = yield* Effect.fork(b.run(together(1000, () => withOutcome(Effect.void, job))))
  yield* until(() => b.link.sent.length >= 1000)
  yield* TestClock.adjust("2 seconds")
  expect(b.link.sent.length).toBeLessThan(1030)
  yield* Fiber.interrupt(waiting)
})

onTestClock("a guard on the key that its caller holds is a defect, however deep", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const inner = withIdempotency(handler.run, job)
  const between = withIdempotency(Effect.flatMap(Effect.fork(inner), Fiber.join), { ...job, name: "between" })
  for (const body of [inner, between]) {
    expect(yield* defectOf(a.run(withIdempotency(body, job)))).toContain(`the key it holds, "${jobKey}"`)
  }
  yield* a.run(withIdempotency(inner, { ...job, name: "outer" }))
  expect(handler.runs).toBe(1)
})
