import { expect } from "@effect/vitest"
import { Clock, Effect, Fiber, Stream, TestClock } from "effect"
import { withIdempotency } from "effect-idempotency"
import { gate, job, range } from "../support/handlers.js"
import { eventually, onTestClock } from "../support/scenario.js"

/** Guarded handlers that take their time, and the second at which each was interrupted. */
const slowHandlers = () => {
  const stoppedAt: Array<number> = []
  const note = Effect.map(Clock.currentTimeMillis, (now) => stoppedAt.push(now / 1000))
  const hang = Effect.onInterrupt(Effect.never, () => note)
  const slow = (key: unknown) => withIdempotency(hang, { ...job, key: String(key) })
  const stream = (keys: ReadonlyArray<unknown>, call = slow) =>
    Stream.runDrain(Stream.mapEffect(Stream.fromIterable(keys), call, { concurrency: 5 }))
  return { hang, slow, stoppedAt, stream }
}

/** Interrupts a program after a minute, and gives the seconds that this takes. */
const timeToStop = <A, E>(program: Effect.Effect<A, E>) =>
  Effect.gen(function* () {
    const fiber = yield* Effect.fork(program)
    yield* TestClock.adjust("1 minute")
    const stopped = yield* Effect.fork(Effect.zipRight(Fiber.interrupt(fiber), Clock.currentTimeMillis))
    yield* eventually(TestClock.adjust("5 seconds"), () => stopped.unsafePoll() !== null)
    return (yield* Fiber.join(stopped)) / 1000 - 60
  })

onTestClock("a Stream's handlers share one grace, and each has all of it", function* ({ worker }) {
  const [a, { stoppedAt, stream }] = [yield* worker(), slowHandlers()]
  expect(yield* timeToStop(a.run(stream(range(20))))).toBe(10)
  expect(stoppedAt).toEqual(Array(5).fill(70))
})

onTestClock("so do those of several Streams in one Scope, and the Layer that closes after them", function* (store) {
  const { slow, stoppedAt, stream } = slowHandlers()
  const program = Effect.gen(function* () {
    yield* Effect.forkDaemon(slow("daemon"))
    for (const keys of ["ab", "cd", "ef"]) yield* Effect.forkScoped(stream([...keys]))
    yield* Effect.never
  })
  expect(yield* timeToStop(program.pipe(Effect.scoped, Effect.provide(store.layer()), Effect.orDie))).toBeCloseTo(10, 1)
  expect(stoppedAt).toEqual(Array(7).fill(70))
})

onTestClock("slow finalizers between the handlers do not start the grace again", function* ({ worker }) {
  const [a, { slow, stream }] = [yield* worker(), slowHandlers()]
  const call = (key: unknown) => Effect.ensuring(slow(key), Effect.sleep("500 millis"))
  expect(yield* timeToStop(a.run(stream(range(5), call)))).toBe(12.5)
})

onTestClock("nor do a Scope's other finalizers", function* ({ worker }) {
  const [a, { slow }] = [yield* worker(), slowHandlers()]
  const slowFinalizer = Effect.addFinalizer(() => Effect.sleep("500 millis"))
  const forkAll = Effect.forEach(range(4), (key) => Effect.zipRight(Effect.forkScoped(slow(key)), slowFinalizer))
  expect(yield* timeToStop(a.run(Effect.scoped(Effect.zipRight(forkAll, Effect.never))))).toBe(12)
})

onTestClock("nested guards share one grace, even one that starts during it", function* ({ worker }) {
  const [a, { hang }] = [yield* worker(), slowHandlers()]
  const nested = hang.pipe(
    withIdempotency({ ...job, name: "inner" }),
    Effect.delay("65 seconds"),
    withIdempotency({ ...job, name: "middle" }),
    withIdempotency(job)
  )
  expect(yield* timeToStop(a.run(nested))).toBe(10)
})

for (const older of ["inner", "outer"]) {
  onTestClock(`nested guards on two Layers share one grace, where the ${older} Layer is older`, function* ({ worker }) {
    const [first, { slow }] = [yield* worker(), slowHandlers()]
    const second = yield* Effect.zipRight(TestClock.adjust("5 seconds"), worker())
    const [inner, outer] = older === "inner" ? [first, second] : [second, first]
    const nested = outer.run(withIdempotency(inner.run(slow("inner")), { ...job, grace: "2 seconds" }))
    expect((yield* timeToStop(nested)) - 5).toBe(10)
  })
}

onTestClock("an inner guard keeps its own grace under an outer one that has none", function* ({ worker }) {
  const [a, { slow }] = [yield* worker(), slowHandlers()]
  expect(yield* timeToStop(a.run(withIdempotency(slow("inner"), { ...job, grace: "0 millis" })))).toBe(10)
})

onTestClock("nested guards share the grace of a Layer that closes", function* ({ worker }) {
  const [a, { slow, stoppedAt }] = [yield* worker(), slowHandlers()]
  yield* Effect.fork(a.run(withIdempotency(Effect.delay(slow("inner"), "65 seconds"), job)))
  yield* TestClock.adjust("1 minute")
  yield* Effect.zipRight(Effect.fork(a.close), TestClock.adjust("1 minute"))
  expect(stoppedAt).toEqual([70])
})

onTestClock("separate interruptions each have a whole grace, however close they come", function* ({ worker }) {
  const [a, { slow, stoppedAt }] = [yield* worker(), slowHandlers()]
  for (const seconds of [1, 5, 11.25, 30]) {
    yield* Effect.fork(a.run(Effect.timeout(slow(seconds), seconds * 1000)))
  }
  for (let step = 0; step < 180; step++) yield* TestClock.adjust(250)
  expect(stoppedAt).toEqual([11, 15, 21.25, 40])
})

onTestClock("each attempt of a retry has a whole grace after its own timeout", function* ({ worker }) {
  const [a, { slow, stoppedAt }] = [yield* worker(), slowHandlers()]
  yield* Effect.fork(a.run(slow("k").pipe(Effect.timeout("500 millis"), Effect.retry({ times: 1 }))))
  yield* TestClock.adjust("1 minute")
  expect(stoppedAt).toEqual([10.5, 21])
})

onTestClock("a call without a key is interrupted at once", function* ({ worker }) {
  const [a, door] = [yield* worker(), yield* gate]
  const call = withIdempotency(door.pass, { ...job, key: undefined }).pipe(Effect.timeout("1 second"), Effect.flip)
  const fiber = yield* Effect.fork(a.run(call))
  yield* TestClock.adjust("1 second")
  expect(door.interrupted).toBe(true)
  expect(yield* Fiber.join(fiber)).toMatchObject({ _tag: "TimeoutException" })
})

onTestClock("workers that take new jobs while their Scope closes share its one grace", function* ({ worker }) {
  const a = yield* worker()
  let jobs = 0
  const next = Effect.suspend(() => withIdempotency(Effect.sleep("9 seconds"), { ...job, key: `k${jobs++}` }))
  const forkAll = Effect.forEach(range(5), (index) =>
    Effect.forkScoped(Effect.delay(Effect.forever(next), (5 - index) * 1500 + 3000))
  )
  expect(yield* timeToStop(a.run(Effect.scoped(Effect.zipRight(forkAll, Effect.never))))).toBeLessThanOrEqual(10)
})

onTestClock("a guard that outlives an interrupted outer one has a whole grace of its own", function* ({ worker }) {
  const [a, { slow, stoppedAt }] = [yield* worker(), slowHandlers()]
  const outer = Effect.zipRight(Effect.forkDaemon(Effect.timeout(slow("daemon"), "30 seconds")), Effect.sleep(2000))
  yield* Effect.fork(a.run(Effect.timeout(withIdempotency(outer, job), "1 second")))
  yield* TestClock.adjust("1 minute")
  expect(stoppedAt).toEqual([40])
})
