import { expect } from "@effect/vitest"
import { Clock, Context, Effect, Fiber, FiberRef, Schema, TestClock } from "effect"
import { withIdempotency } from "effect-idempotency"
import { job, numbered } from "../support/handlers.js"
import { onTestClock } from "../support/scenario.js"

class Tenant extends Context.Tag("Tenant")<Tenant, string>() {}

for (const [kind, pause] of [
  ["synchronous", Effect.void],
  ["asynchronous", Effect.promise(async () => {})]
] as const) {
  onTestClock(`a ${kind} handler sees its caller's services, clock and log annotations`, function* ({ logs, worker }) {
    const a = yield* worker()
    yield* TestClock.setTime(42)
    const handler = Effect.zipRight(
      Effect.tap(pause, Effect.log("inside")),
      Effect.all([Tenant, Clock.currentTimeMillis])
    )
    const call = withIdempotency(handler, { ...job, success: Schema.Tuple(Schema.String, Schema.Number) })
    expect(yield* a.run(call.pipe(Effect.provideService(Tenant, "acme"), Effect.annotateLogs({ request: 7 })))).toEqual(
      ["acme", 42]
    )
    expect(logs).toEqual([{ level: "INFO", message: "inside", annotations: { request: 7 } }])
  })

  onTestClock(`FiberRefs pass through a ${kind} handler as if it were unguarded`, function* ({ worker }) {
    const a = yield* worker()
    const [plain, untouched] = [yield* FiberRef.make(1), FiberRef.unsafeMake("initial")]
    const resetByForks = yield* FiberRef.make(1, { fork: () => 0, join: (parent) => parent })
    const double = Effect.forEach([plain, resetByForks], (ref) => FiberRef.update(ref, (n) => n * 2), { discard: true })
    const handler = Effect.zipRight(pause, Effect.locally(double, untouched, "local"))
    yield* Effect.flip(a.run(withIdempotency(Effect.zipRight(handler, Effect.fail("busy")), job)))
    yield* a.run(withIdempotency(handler, job))
    expect(yield* Effect.all([plain, resetByForks, untouched].map(FiberRef.get))).toEqual([4, 4, "initial"])
  })
}

onTestClock("a handler's resources belong to its caller's Scope", function* ({ worker }) {
  const [a, events] = [yield* worker(), [] as Array<string>]
  const note = (event: string) => Effect.sync(() => events.push(event))
  yield* a.run(
    Effect.scoped(
      Effect.zipRight(
        withIdempotency(
          Effect.addFinalizer(() => note("closed")),
          job
        ),
        note("returned")
      )
    )
  )
  expect(events).toEqual(["returned", "closed"])
})

onTestClock("the caller is as interruptible afterwards as before", function* ({ worker }) {
  const call = withIdempotency(Effect.yieldNow(), { ...job, key: null })
  const after = (yield* worker()).run(Effect.zipRight(call, Effect.checkInterruptible(Effect.succeed)))
  expect([yield* after, yield* Effect.uninterruptible(after)]).toEqual([true, false])
})

onTestClock("a fork that outlives its handler may guard the same key, and gets the replay", function* ({ worker }) {
  const [a, later] = [yield* worker(), yield* Effect.makeLatch()]
  let fork: Fiber.Fiber<number, unknown> | undefined
  const handler = Effect.forkDaemon(later.whenOpen(withIdempotency(Effect.succeed(2), numbered))).pipe(
    Effect.map((fiber) => ((fork = fiber), 1))
  )
  yield* Effect.zipRight(a.run(withIdempotency(handler, numbered)), later.open)
  expect(yield* Fiber.join(fork!)).toBe(1)
})
