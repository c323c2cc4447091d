import { expect, it } from "@effect/vitest"
import { Effect, pipe } from "effect"
import * as EventTier from "effect-idempotency/event"
import { counter, gate } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock } from "../support/scenario.js"

onEveryStorage("one event, two handlers, delivered twice: each runs once", function* ({ worker }) {
  const [a, email, ledger] = [yield* worker(), counter(), counter()]
  const handlers = [
    EventTier.withIdempotency(() => email.run, { name: "email" }),
    pipe(() => ledger.run, EventTier.withIdempotency({ name: "ledger" }))
  ]
  yield* a.run(Effect.forEach([...handlers, ...handlers], (handle) => handle({ id: "e-1" }), { concurrency: 4 }))
  expect([email.runs, ledger.runs]).toEqual([1, 1])
})

it("keyOf gives the documented keys, and a name is required", () => {
  const keyOf = (options: object) =>
    EventTier.withIdempotency(() => Effect.void, options as never).keyOf({ id: "e-1", source: "shop" })
  expect(keyOf({ name: "email" })).toBe("idempotency:event:email:e-1")
  expect(keyOf({ name: null })).toBe("idempotency:event:e-1")
  expect(keyOf({ name: null, key: () => "own" })).toBe("idempotency:event:own")
  expect(() => keyOf({})).toThrow("name is missing")
})

onEveryStorage("dispatch runs in series, and a retry runs only what has not succeeded", function* ({ worker }) {
  const [a, ran] = [yield* worker(), [] as Array<string>]
  const step =
    (name: string, fails = () => false) =>
    () =>
      Effect.suspend(() => (ran.push(name), fails() ? Effect.fail("busy") : Effect.sleep(1)))
  const onPlaced = EventTier.dispatch({
    email: step("email"),
    ledger: step("ledger", () => ran.length === 2),
    stock: step("stock")
  })
  const deliver = a.run(onPlaced({ id: "e-1" }))
  expect([yield* Effect.flip(deliver), ran]).toEqual(["busy", ["email", "ledger"]])
  yield* Effect.all([
    deliver,
    deliver,
    a.run(EventTier.withIdempotency(step("alone"), { name: "email" })({ id: "e-1" }))
  ])
  expect(ran).toEqual(["email", "ledger", "ledger", "stock"])
  expect(onPlaced.keyOf({ id: "e-1" }, "ledger")).toBe("idempotency:event:ledger:e-1")
})

onTestClock("dispatch gives its options to every handler", function* ({ worker }) {
  const [a, nothing] = [yield* worker(), (_message: { ref: string; total: number }) => Effect.void]
  const onPlaced = EventTier.dispatch(
    { email: nothing, ledger: nothing },
    { key: ({ ref }) => ref, fingerprint: ({ total }) => total, retention: "1 second" }
  )
  yield* a.run(onPlaced({ ref: "r", total: 1 }))
  expect(yield* a.run(entryOf("idempotency:event:ledger:r"))).toMatchObject({ expiresAt: new Date(1000) })
  expect(yield* Effect.flip(a.run(onPlaced({ ref: "r", total: 2 })))).toMatchObject({ _tag: "KeyReused" })
})

onTestClock("an event in flight is refused, unless unsafeDropInFlight is set", function* ({ worker }) {
  const [a, door] = [yield* worker({ wait: "0 millis" }), yield* gate]
  const deliver = (unsafeDropInFlight: boolean) =>
    a.run(EventTier.withIdempotency(() => door.pass, { name: "email", unsafeDropInFlight })({ id: "e-1" }))
  yield* Effect.zipRight(Effect.fork(deliver(false)), door.reached)
  expect(yield* Effect.flip(deliver(false))).toMatchObject({ _tag: "InFlight" })
  expect(yield* deliver(true)).toBeUndefined()
})
