import { expect } from "@effect/vitest"
import { Effect, Fiber, TestClock } from "effect"
import { withIdempotency, withOutcome } from "effect-idempotency"
import { counter, gate, job, jobKey, numbered } from "../support/handlers.js"
import { entryOf, failing, has, onEveryStorage, onTestClock, until } from "../support/scenario.js"

const closed = { _tag: "StorageError", handlerRan: false, next: "retry", detail: "the Layer is closed" }

onEveryStorage("closing lets a running handler finish its steps, and refuses new calls", function* ({ worker }) {
  const [a, b, door] = [yield* worker({ grace: "100 seconds" }), yield* worker(), yield* gate]
  const nextStep = withIdempotency(Effect.succeed(1), { ...numbered, name: "step" })
  const call = yield* Effect.fork(a.run(withIdempotency(Effect.zipRight(door.pass, nextStep), numbered)))
  yield* door.reached
  const duplicate = yield* Effect.fork(Effect.flip(a.run(withIdempotency(Effect.void, job))))
  const closing = yield* Effect.fork(a.close)
  expect(yield* Fiber.join(duplicate)).toMatchObject(closed)
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.void, { ...job, key: "new" })))).toMatchObject(closed)
  expect(closing.unsafePoll()).toBeNull()
  yield* Effect.zipRight(door.open, Fiber.join(closing))
  expect(yield* b.run(entryOf(jobKey))).toMatchObject({ state: "processed" })
  expect(yield* Fiber.join(call)).toBe(1)
})

onEveryStorage("closing stops a handler that outlasts its grace, and frees its key", function* ({ worker }) {
  const [a, b, door] = [yield* worker({ grace: "10 millis" }), yield* worker(), yield* gate]
  const call = yield* Effect.fork(Effect.flip(a.run(withIdempotency(door.pass, job))))
  yield* Effect.zipRight(door.reached, a.close)
  expect(yield* b.run(entryOf(jobKey))).toBeUndefined()
  expect(yield* Fiber.join(call)).toMatchObject({ _tag: "ClaimLost", reason: "closed", next: "retry" })
})

onEveryStorage("closing waits for a pending confirm", function* ({ tapped, worker }) {
  const [a, b] = [yield* tapped(), yield* worker()]
  a.link.intercept = failing("Confirm")
  yield* a.run(withIdempotency(Effect.succeed(1), numbered))
  const closing = yield* Effect.fork(a.close)
  const before = a.link.sent.length
  yield* until(() => a.link.sent.length > before + 1)
  a.link.intercept = undefined
  yield* Fiber.join(closing)
  expect(yield* b.run(entryOf(jobKey))).toMatchObject({ outcome: { value: 1 } })
})

onEveryStorage("closing gives up on a dead store, and logs the keys at risk", function* ({ logs, tapped }) {
  const a = yield* tapped({ timeout: "100 millis" })
  a.link.intercept = (operations) =>
    has(operations, "Confirm") ? Effect.never : Effect.succeed(operations.map(() => ({ _tag: "Accepted" })))
  yield* Effect.zipRight(a.run(withIdempotency(Effect.void, job)), a.close)
  expect(logs.at(-1)).toMatchObject({ level: "ERROR", annotations: { count: 1, keys: [jobKey] } })
  expect(has(a.link.sent, "Release")).toBe(false)
})

onEveryStorage("a claim on the wire when closing starts is settled by the time it ends", function* (store) {
  const [a, b] = [yield* store.tapped({ grace: "100 seconds" }), yield* store.worker()]
  const [reply, door] = [yield* gate, yield* gate]
  a.link.intercept = (operations, send) => (has(operations, "Claim") ? Effect.zipLeft(send, reply.pass) : send)
  const call = yield* Effect.fork(Effect.flip(a.run(withIdempotency(door.pass, job))))
  yield* reply.reached
  const closing = yield* Effect.fork(a.close)
  yield* Effect.all([Effect.sleep(1), reply.open, Fiber.join(closing)])
  expect(yield* Fiber.join(call)).toMatchObject({ _tag: "StorageError", handlerRan: false })
  expect(yield* b.run(entryOf(jobKey))).toBeUndefined()
})

onTestClock("a closed Layer runs nothing and leaves no timer", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  yield* Effect.zipRight(a.run(withOutcome(Effect.yieldNow(), job)), a.close)
  expect(yield* Effect.flip(a.run(withIdempotency(handler.run, { ...job, key: "new" })))).toMatchObject(closed)
  yield* TestClock.adjust("1 second")
  expect([handler.runs, [...(yield* TestClock.sleeps())]]).toEqual([0, []])
})
