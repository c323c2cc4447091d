import { expect } from "@effect/vitest"
import { Effect, Fiber, TestClock } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import { counter, gate, job, numbered, together } from "../support/handlers.js"
import { live, onTestClock, patient, start, until } from "../support/scenario.js"

/** What a user would write for a store that keeps its records for ever. */
const overMap = (): Storage.Operations => {
  const records = new Map<string, Storage.Claim | Storage.Confirm>()
  return {
    claim: (claim) =>
      Effect.promise(async () => {
        const found = records.get(claim.key) ?? records.set(claim.key, claim).get(claim.key)!
        if (found._tag === "Confirm")
          return { _tag: "Processed", fingerprint: found.fingerprint, outcome: found.outcome }
        if (found.owner === claim.owner) return Storage.Reply.accepted
        return { _tag: "Held", fingerprint: found.fingerprint, age: 0, expiresIn: found.ttl }
      }),
    confirm: (confirm) =>
      Effect.sync(() => {
        if ((records.get(confirm.key) ?? confirm).owner !== confirm.owner) return Storage.Reply.taken
        records.set(confirm.key, confirm)
        return Storage.Reply.accepted
      }),
    release: ({ key, owner }) => Effect.sync(() => records.get(key)?.owner === owner && records.delete(key))
  }
}

const unused = () => Effect.dieMessage("Not used by these tests")
const over = (execute: Storage.Backend["execute"], batching?: Storage.Batching, options: Storage.Options = patient) =>
  start(Storage.layer(Effect.succeed({ execute, batching, inspect: unused, list: unused, forget: unused }), options))
const keyed = (key: string) => withIdempotency(Effect.void, { name: null, key })

live("three operations of a user's own make a storage", function* () {
  const [a, handler] = [yield* over(Storage.eachOperation(overMap())), counter()]
  const failsOnce = Effect.filterOrFail(handler.next, (run) => run > 1)
  const results = yield* a.run(together(50, () => Effect.retry(withIdempotency(failsOnce, numbered), { times: 1 })))
  expect([new Set(results), handler.runs]).toEqual([new Set([2]), 2])
})

live("an operation that fails, dies or throws fails alone", function* () {
  const store = overMap()
  const claim: Storage.Operations["claim"] = (operation) => {
    if (operation.key.endsWith("throws")) throw new Error("threw")
    if (operation.key.endsWith("dies")) return Effect.dieMessage("died")
    return operation.key.endsWith("fails") ? Effect.fail("failed") : store.claim(operation)
  }
  const a = yield* over(Storage.eachOperation({ ...store, claim }))
  const keys = ["a", "throws", "b", "dies", "fails", "c"]
  const details = together(6, (i) =>
    Effect.catchTag(keyed(keys[i]!), "StorageError", ({ detail }) => Effect.succeed(detail))
  )
  expect(yield* a.run(details)).toEqual([undefined, "threw", undefined, "died", "failed", undefined])
})

live("a backend that throws, or gives too few replies, runs no handler", function* () {
  const throws = () => {
    throw new Error("bug")
  }
  for (const execute of [throws, () => [], () => Effect.succeed([]), () => Effect.succeed(undefined as never)]) {
    const [a, handler] = [yield* over(execute, undefined, { timeout: "50 millis" }), counter()]
    expect(yield* Effect.flip(a.run(withIdempotency(handler.run, job)))).toMatchObject({ _tag: "StorageError" })
    expect(handler.runs).toBe(0)
  }
})

live("batches keep to their size, concurrency and lane, and a stuck lane stops no other", function* () {
  const [execute, stuck] = [Storage.eachOperation(overMap()), yield* gate]
  const lane = (key: string) => key.at(-1)!
  const batches: Array<Array<string>> = []
  const a = yield* over(
    (operations) => {
      batches.push(operations.map(({ key }) => lane(key)))
      return Effect.zipRight(lane(operations[0]!.key) === "x" ? stuck.pass : Effect.void, execute(operations) as never)
    },
    { size: 5, concurrency: 2, lane }
  )
  const waiting = yield* Effect.fork(a.run(together(40, (i) => keyed(`${i}x`))))
  yield* a.run(together(40, (i) => keyed(`${i}y`)))
  expect(batches.filter((batch) => batch[0] === "x")).toHaveLength(2)
  yield* Effect.zipRight(stuck.open, Fiber.join(waiting))
  expect(batches.flat()).toHaveLength(160)
  expect(Math.max(...batches.map((batch) => batch.length))).toBe(5)
  expect(batches.filter((batch) => new Set(batch).size > 1)).toEqual([])
})

live("a locked claim counts as in flight, and a locked confirm is sent until it lands", function* () {
  const store = overMap()
  const locks = { claim: 1, confirm: 3 }
  const a = yield* over(
    Storage.eachOperation({
      ...store,
      claim: (claim) => (locks.claim-- > 0 ? Effect.succeed(Storage.Reply.locked) : store.claim(claim)),
      confirm: (confirm) => (locks.confirm-- > 0 ? Effect.succeed(Storage.Reply.locked) : store.confirm(confirm))
    })
  )
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.void, { ...job, wait: "0 millis" })))).toMatchObject({
    _tag: "InFlight"
  })
  yield* a.run(withIdempotency(Effect.void, job))
  expect(locks.confirm).toBe(-1)
})

onTestClock("a batch that never answers gives up its place at the deadline", function* () {
  const execute = Storage.eachOperation(overMap())
  let batches = 0
  const a = yield* over((operations) => (batches++ === 0 ? Effect.never : execute(operations)), { concurrency: 1 }, {})
  const lost = yield* Effect.fork(Effect.flip(a.run(keyed("lost"))))
  yield* Effect.zipRight(
    until(() => batches === 1),
    TestClock.adjust("5 seconds")
  )
  expect(yield* Fiber.join(lost)).toMatchObject({ _tag: "StorageError" })
  // The clock stands still from here, so this also shows that no timer is needed to send.
  yield* a.run(keyed("next"))
})
