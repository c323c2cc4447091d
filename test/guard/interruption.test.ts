import { expect } from "@effect/vitest"
import { Duration, Effect, Exit, Fiber, TestClock } from "effect"
import { withIdempotency } from "effect-idempotency"
import { counter, gate, job, jobKey, numbered, together } from "../support/handlers.js"
import { entryOf, has, onEveryStorage, onTestClock, reaches, until } from "../support/scenario.js"

const grace = "100 seconds"

onEveryStorage("guard, timeout, retry: a promise that ignores cancellation runs once", function* ({ worker }) {
  const [a, started] = [yield* worker({ grace }), yield* Effect.makeLatch()]
  let charges = 0
  let attempts = 0
  const charge = Effect.promise(() => new Promise<number>((resolve) => setTimeout(resolve, 50, ++charges)))
  const guarded = a.run(withIdempotency(Effect.zipRight(started.open, charge), numbered))
  // The first attempt times out as soon as the charge is under way, however slow the claim was.
  const timeout = Effect.suspend(() =>
    ++attempts === 1 ? Effect.flip(Effect.as(started.await, "late")) : Effect.never
  )
  expect(yield* guarded.pipe(Effect.raceFirst(timeout), Effect.retry({ times: 1 }))).toBe(1)
  expect([attempts, charges]).toEqual([2, 1])
})

onEveryStorage("when one of four siblings fails and all are retried, the other three run once", function* (store) {
  const [a, runs] = [yield* store.worker({ grace }), [0, 0, 0, 0]]
  const failed = yield* Effect.makeLatch()
  const handle = (i: number) =>
    Effect.gen(function* () {
      const isFirst = ++runs[i]! === 1
      if (i !== 0) return yield* Effect.zipRight(failed.await, Effect.sleep(20))
      if (isFirst)
        yield* Effect.zipRight(
          until(() => !runs.includes(0)),
          Effect.fail("busy")
        )
    }).pipe(
      withIdempotency({ ...job, key: `k${i}` }),
      Effect.tapError(() => failed.open)
    )
  yield* a.run(Effect.retry(together(4, handle), { times: 1 }))
  expect(runs).toEqual([2, 1, 1, 1])
})

onEveryStorage("with no grace, an interrupted handler's key is free when the interruption ends", function* (store) {
  const [a, door] = [yield* store.worker(), yield* gate]
  const call = yield* Effect.fork(a.run(withIdempotency(door.pass, { ...job, grace: Duration.zero })))
  yield* door.reached
  expect(Exit.isInterrupted(yield* Fiber.interrupt(call))).toBe(true)
  expect([door.interrupted, yield* a.run(entryOf(jobKey))]).toEqual([true, undefined])
})

onEveryStorage("a caller interrupted while it claims leaves at once, and its claim is released", function* (store) {
  const [a, handler, reply] = [yield* store.tapped(), counter(), yield* gate]
  a.link.intercept = (operations, send) => (has(operations, "Claim") ? Effect.zipLeft(send, reply.pass) : send)
  const call = yield* Effect.fork(a.run(withIdempotency(handler.run, job)))
  yield* Effect.zipRight(reply.reached, Fiber.interrupt(call))
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "inFlight" })
  yield* Effect.zipRight(reply.open, a.run(reaches(jobKey, undefined)))
  expect(handler.runs).toBe(0)
})

onEveryStorage("a handler past maxRun is interrupted, and its key freed", function* ({ worker }) {
  const a = yield* worker()
  const error = yield* Effect.flip(a.run(withIdempotency(Effect.never, { ...job, maxRun: "20 millis" })))
  expect(error).toMatchObject({ _tag: "ClaimLost", reason: "maxRun", key: jobKey, handlerRan: true, next: "retry" })
  expect(yield* a.run(entryOf(jobKey))).toBeUndefined()
})

onTestClock("Effect.timeout around the guard waits for the handler, and the retry replays", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const call = Effect.zipLeft(handler.next, Effect.sleep("9 seconds")).pipe(withIdempotency(numbered))
  const fiber = yield* Effect.fork(a.run(call.pipe(Effect.timeout("1 second"), Effect.retry({ times: 1 }))))
  yield* TestClock.adjust("9 seconds")
  expect([yield* Fiber.join(fiber), handler.runs]).toEqual([1, 1])
})

onTestClock("grace is 10 seconds from the interruption, and then the key is released", function* ({ worker }) {
  const [a, door] = [yield* worker(), yield* gate]
  const call = yield* Effect.fork(a.run(withIdempotency(door.pass, job)))
  yield* TestClock.adjust("1 minute")
  const interruption = yield* Effect.fork(Fiber.interrupt(call))
  yield* TestClock.adjust(9_999)
  expect([door.interrupted, interruption.unsafePoll()]).toEqual([false, null])
  yield* TestClock.adjust(1)
  expect(Exit.isInterrupted(yield* Fiber.join(interruption))).toBe(true)
  expect([door.interrupted, yield* a.run(entryOf(jobKey))]).toEqual([true, undefined])
})

onTestClock("maxRun is one hour, and ends an infinite grace too", function* ({ worker }) {
  const [a, door] = [yield* worker(), yield* gate]
  const call = yield* Effect.fork(a.run(withIdempotency(door.pass, { ...job, grace: Duration.infinity })))
  yield* Effect.zipRight(door.reached, Fiber.interruptFork(call))
  yield* TestClock.adjust(3_599_999)
  expect(door.interrupted).toBe(false)
  yield* Effect.zipRight(TestClock.adjust(1), Fiber.await(call))
  expect(door.interrupted).toBe(true)
})

onTestClock("a hang that ignores interruption cannot hold its key past maxRun and claimTtl", function* ({ worker }) {
  const [a, door] = [yield* worker({ maxRun: "1 minute", claimTtl: "30 seconds" }), yield* gate]
  yield* Effect.fork(a.run(withIdempotency(Effect.uninterruptible(door.pass), numbered as never)))
  yield* TestClock.adjust("90 seconds")
  expect(yield* a.run(withIdempotency(Effect.succeed(2), numbered))).toBe(2)
})

onTestClock("a handler's own timeout works, even under an uninterruptible caller", function* ({ worker }) {
  const a = yield* worker()
  const call = Effect.never.pipe(Effect.timeout("1 second"), withIdempotency(job), Effect.uninterruptible, Effect.flip)
  const fiber = yield* Effect.fork(a.run(call))
  yield* TestClock.adjust("1 second")
  expect(yield* Fiber.join(fiber)).toMatchObject({ _tag: "TimeoutException" })
})

onTestClock("a waiting duplicate is interrupted at once, and the claim stays", function* ({ worker }) {
  const [a, door] = [yield* worker(), yield* gate]
  yield* Effect.fork(a.run(withIdempotency(door.pass, job)))
  yield* door.reached
  const duplicate = yield* Effect.fork(a.run(withIdempotency(Effect.void, { ...job, wait: Duration.infinity })))
  yield* TestClock.adjust("1 minute")
  expect(Exit.isInterrupted(yield* Fiber.interrupt(duplicate))).toBe(true)
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "inFlight" })
})
