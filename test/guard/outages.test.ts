import { expect } from "@effect/vitest"
import { Effect, Fiber, TestClock } from "effect"
import { withIdempotency, withOutcome } from "effect-idempotency"
import { readFileSync } from "node:fs"
import { counter, gate, job, jobKey, numbered } from "../support/handlers.js"
import { entryOf, eventually, failing, has, onEveryStorage, onTestClock, reaches, until } from "../support/scenario.js"

const atClaim = { _tag: "StorageError", operation: "claim", key: jobKey, handlerRan: false, next: "retry" }

onEveryStorage("a claim that lands but reports failure runs nothing, and is released", function* (store) {
  const [a, b, handler] = [yield* store.tapped(), yield* store.worker(), counter()]
  a.link.intercept = (operations, send) =>
    has(operations, "Claim") ? Effect.zipRight(send, Effect.fail(new Error("the store is down"))) : send
  const error = yield* Effect.flip(a.run(withIdempotency(handler.next, numbered)))
  expect(error).toMatchObject({ ...atClaim, detail: "the store is down" })
  expect(yield* b.run(withOutcome(handler.next, numbered))).toEqual({ value: 1, replayed: false })
})

onEveryStorage("a silent claim is abandoned, not interrupted, and released when it lands late", function* (store) {
  const [a, b] = [yield* store.tapped({ timeout: "100 millis" }), yield* store.worker()]
  const [handler, wire, landed] = [counter(), yield* gate, yield* Effect.makeLatch()]
  a.link.intercept = (operations, send) =>
    has(operations, "Claim") ? wire.pass.pipe(Effect.zipRight(send), Effect.zipLeft(landed.open)) : send
  expect(yield* Effect.flip(a.run(withIdempotency(handler.run, job)))).toMatchObject(atClaim)
  yield* until(() => has(a.link.sent, "Release") && a.link.underWay === 0)
  yield* Effect.all([wire.open, landed.await, b.run(reaches(jobKey, undefined))])
  expect([handler.runs, wire.interrupted]).toEqual([0, false])
})

onTestClock("storage has 5 seconds to answer", function* ({ tapped }) {
  const [a, wire] = [yield* tapped(), yield* gate]
  a.link.intercept = (_, send) => Effect.zipRight(wire.pass, send)
  const call = yield* Effect.fork(Effect.flip(a.run(withIdempotency(Effect.void, job))))
  yield* TestClock.adjust(4_999)
  expect(call.unsafePoll()).toBeNull()
  yield* TestClock.adjust(1)
  expect(yield* Fiber.join(call)).toMatchObject({ ...atClaim, detail: "no answer within 5000 ms" })
})

onTestClock("a claim answered after it has lapsed does not run beside its successor", function* (store) {
  const [a, b] = [yield* store.tapped({ claimTtl: "1 second" }), yield* store.worker()]
  const [handler, reply] = [counter(), yield* gate]
  a.link.intercept = (_, send) => Effect.zipLeft(send, reply.pass)
  const slow = yield* Effect.fork(a.run(withOutcome(handler.next, numbered)))
  yield* TestClock.adjust("2 seconds")
  yield* Effect.zipRight(b.run(withIdempotency(handler.next, numbered)), reply.open)
  expect(yield* Fiber.join(slow)).toEqual({ value: 1, replayed: true })
})

onEveryStorage("every operation can be sent twice: the owner still owns its key", function* ({ tapped }) {
  const [a, handler] = [yield* tapped({ wait: "0 millis" }), counter()]
  a.link.intercept = (_, send) => Effect.zipRight(send, send)
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.fail("busy"), job)))).toBe("busy")
  expect(yield* a.run(withOutcome(handler.next, numbered))).toEqual({ value: 1, replayed: false })
  expect(yield* a.run(withOutcome(handler.next, numbered))).toEqual({ value: 1, replayed: true })
})

onEveryStorage("a failed confirm returns the result, never releases, and is retried", function* (store) {
  const [a, b, handler] = [yield* store.tapped(), yield* store.worker({ wait: "0 millis" }), counter()]
  const call = withOutcome(handler.next, numbered)
  a.link.intercept = failing("Confirm")
  expect(yield* a.run(call)).toEqual({ value: 1, replayed: false })
  expect(yield* a.run(call)).toEqual({ value: 1, replayed: true })
  expect(yield* Effect.flip(b.run(call))).toMatchObject({ _tag: "InFlight" })
  yield* until(() => a.link.sent.length > 4)
  a.link.intercept = undefined
  yield* b.run(reaches(jobKey, "processed"))
  expect(yield* b.run(call)).toEqual({ value: 1, replayed: true })
  expect(has(a.link.sent, "Release")).toBe(false)
  expect(store.logs).toMatchObject([{ level: "WARN", annotations: { key: jobKey } }])
})

onTestClock("a claim is renewed for as long as its confirm keeps failing", function* ({ tapped }) {
  const a = yield* tapped({ claimTtl: "10 seconds", maxRun: "5 seconds" })
  a.link.intercept = failing("Confirm")
  yield* a.run(withIdempotency(Effect.void, job))
  for (let second = 0; second < 40; second++) yield* TestClock.adjust("1 second")
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "inFlight", since: new Date(0) })
  a.link.intercept = undefined
  yield* Effect.zipRight(TestClock.adjust("2 seconds"), a.run(reaches(jobKey, "processed")))
})

onEveryStorage("a failed release keeps the handler's error, and is retried", function* ({ tapped }) {
  const a = yield* tapped()
  a.link.intercept = failing("Release")
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.fail("busy"), job)))).toBe("busy")
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "inFlight" })
  a.link.intercept = undefined
  yield* a.run(reaches(jobKey, undefined))
})

onTestClock("a renewal that lands after the release does not keep the key", function* ({ tapped }) {
  const [a, door, wire] = [yield* tapped(), yield* gate, yield* gate]
  const call = yield* Effect.fork(a.run(withIdempotency(Effect.zipRight(door.pass, Effect.fail("busy")), job)))
  yield* door.reached
  a.link.intercept = (operations, send) => (has(operations, "Claim") ? Effect.zipRight(wire.pass, send) : send)
  yield* Effect.all([TestClock.adjust("100 seconds"), wire.reached, door.open, Fiber.await(call), wire.open])
  yield* until(() => a.link.sent.length === 4)
  expect(a.link.sent.map(({ _tag }) => _tag)).toEqual(["Claim", "Claim", "Release", "Release"])
  expect(yield* a.run(entryOf(jobKey))).toBeUndefined()
})

onTestClock("storage that always answers later than claimTtl runs no handler", function* ({ tapped }) {
  const [a, handler] = [yield* tapped({ claimTtl: "1 second" }), counter()]
  a.link.intercept = (operations, send) => (has(operations, "Claim") ? Effect.zipLeft(send, Effect.sleep(2000)) : send)
  const call = yield* Effect.fork(Effect.flip(a.run(withIdempotency(handler.run, job))))
  yield* eventually(TestClock.adjust("1 second"), () => call.unsafePoll() !== null)
  expect(yield* Fiber.join(call)).toMatchObject({ ...atClaim, detail: expect.stringContaining("claimTtl") })
  expect(handler.runs).toBe(0)
})

onTestClock("a claim that lands after its release, unanswered, blocks its key for claimTtl", function* (store) {
  const [a, b, wire] = [yield* store.tapped(), yield* store.worker({ wait: "0 millis" }), yield* gate]
  a.link.intercept = (operations, send) =>
    has(operations, "Claim") ? Effect.all([wire.pass, send]).pipe(Effect.zipRight(Effect.never)) : send
  const call = yield* Effect.fork(Effect.flip(a.run(withIdempotency(Effect.void, job))))
  yield* Effect.all([TestClock.adjust("6 seconds"), Fiber.join(call), wire.open, b.run(reaches(jobKey, "inFlight"))])
  yield* TestClock.adjust("299 seconds")
  expect(yield* Effect.flip(b.run(withIdempotency(Effect.void, job)))).toMatchObject({ _tag: "InFlight" })
  yield* Effect.zipRight(TestClock.adjust("1 second"), b.run(withIdempotency(Effect.void, job)))
  const manual = readFileSync(new URL("../../docs/guard.md", import.meta.url), "utf8")
  expect(manual).toMatch(/lands after that release.*never answered.*`claimTtl`/)
})
