import { expect } from "@effect/vitest"
import { Effect, Fiber, TestClock } from "effect"
import { claim, withIdempotency } from "effect-idempotency"
import { counter, Declined, defectOf, job, jobKey, numbered } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock } from "../support/scenario.js"

const options = { ...numbered, failure: Declined, wait: "0 millis" } as const
// On a fiber of its own, so that what the test does next is not inside the claim, as another worker would not be.
const apart = <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.flatMap(Effect.fork(effect), Fiber.join)
const claimed = Effect.filterOrDieMessage(claim(options), (found) => found._tag === "Claimed", "It was replayed")

onEveryStorage("closing the Scope releases a claim, unless it was confirmed", function* ({ worker }) {
  const [a, b] = [yield* worker(), yield* worker()]
  const rival = Effect.flip(b.run(Effect.scoped(claim(options))))
  expect(yield* a.run(Effect.scoped(Effect.zipRight(apart(claimed), rival)))).toMatchObject({ _tag: "InFlight" })
  expect(yield* b.run(entryOf(jobKey))).toBeUndefined()

  yield* a
    .run(Effect.scoped(Effect.flatMap(claimed, (mine) => Effect.zipRight(mine.confirm(7), Effect.fail("later")))))
    .pipe(Effect.flip)
  expect(yield* b.run(Effect.scoped(claim(options)))).toEqual({ _tag: "Replayed", value: 7 })
  expect(yield* b.run(withIdempotency(Effect.succeed(8), options))).toBe(7)
})

onEveryStorage("confirmFailure stores a final error", function* ({ worker }) {
  const a = yield* worker()
  yield* a.run(Effect.scoped(Effect.flatMap(claimed, (mine) => mine.confirmFailure(new Declined({ code: "51" })))))
  expect(yield* Effect.flip(a.run(Effect.scoped(claim(options))))).toEqual(new Declined({ code: "51" }))
})

onTestClock("confirming twice, or after the Scope has closed, is a defect", function* ({ worker }) {
  const a = yield* worker()
  const released = yield* a.run(Effect.scoped(claimed))
  expect(yield* defectOf(released.confirm(1))).toContain("already")
  const mine = yield* a.run(claimed)
  yield* mine.confirm(2)
  expect(yield* defectOf(mine.confirm(3))).toContain("already")
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ outcome: { value: 2 } })
})

onTestClock("a claim is renewed until maxRun, which `lost` reports", function* ({ worker }) {
  const a = yield* worker({ maxRun: "20 minutes" })
  const lost = yield* Effect.fork(Effect.flip((yield* a.run(claimed)).lost))
  yield* TestClock.adjust("19 minutes")
  expect([lost.unsafePoll(), yield* a.run(entryOf(jobKey))]).toMatchObject([null, { state: "inFlight" }])
  yield* TestClock.adjust("1 minute")
  expect(yield* Fiber.join(lost)).toMatchObject({ _tag: "ClaimLost", reason: "maxRun" })
})

onTestClock("a claim that another worker took fails in `lost` and in `confirm`", function* ({ tapped, worker }) {
  const [a, b] = [yield* tapped(), yield* worker()]
  const mine = yield* apart(a.run(claimed))
  a.link.intercept = () => Effect.fail("down")
  yield* TestClock.adjust("5 minutes")
  yield* b.run(withIdempotency(Effect.succeed(2), options))
  a.link.intercept = undefined
  yield* TestClock.adjust("1 minute")
  for (const step of [mine.lost, mine.confirm(1)]) {
    expect(yield* Effect.flip(step)).toMatchObject({ _tag: "ClaimLost", reason: "taken" })
  }
})

onTestClock("a keyless claim always succeeds, and stores nothing", function* ({ tapped }) {
  const [a, handler] = [yield* tapped(), counter()]
  const work = Effect.flatMap(claim({ ...job, key: null }), (found) =>
    found._tag === "Claimed" ? Effect.zipRight(handler.run, found.confirm()) : Effect.void
  )
  yield* a.run(Effect.repeatN(Effect.scoped(work), 1))
  expect([handler.runs, a.link.sent]).toEqual([2, []])
})

onTestClock("claiming a key twice in one Scope is a defect, until it is confirmed", function* ({ worker }) {
  const a = yield* worker()
  const mine = yield* a.run(claimed)
  expect(yield* defectOf(a.run(claim(options)))).toContain("the key it holds")
  yield* mine.confirm(1)
  expect(yield* a.run(claim(options))).toEqual({ _tag: "Replayed", value: 1 })
})
