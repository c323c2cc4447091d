import { expect } from "@effect/vitest"
import { Effect, Schema, TestClock } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { setFlagsFromString } from "node:v8"
import { runInNewContext } from "node:vm"
import { counter, defectOf, job, jobKey, numbered, range } from "../support/handlers.js"
import { eventually, onTestClock, start } from "../support/scenario.js"

const full = { _tag: "StorageError", handlerRan: false, detail: expect.stringContaining("full") }

onTestClock("retention ends to the millisecond on TestClock, counted from the confirm", function* () {
  const [a, handler] = [yield* start(MemoryStorage.layer({ retention: "3 days" })), counter()]
  const call = a.run(withIdempotency(Effect.zipLeft(handler.next, TestClock.adjust("1 second")), numbered))
  yield* Effect.zipRight(call, TestClock.adjust(3 * 86_400_000 - 1))
  expect(yield* call).toBe(1)
  yield* TestClock.adjust(1)
  expect(yield* call).toBe(2)
})

onTestClock("a full store refuses new keys, keeps old ones, and has room again as they go", function* () {
  const [a, handler] = [yield* start(MemoryStorage.layer({ maxKeys: 2 })), counter()]
  const call = (key: string) => a.run(withIdempotency(handler.next, { ...numbered, key }))
  yield* Effect.zipRight(
    call("k"),
    a.run(withIdempotency(handler.run, { ...job, key: "brief", retention: "10 millis" }))
  )
  expect([yield* Effect.flip(call("new")), yield* call("k")]).toMatchObject([full, 1])
  yield* TestClock.adjust(10)
  expect([yield* call("new"), yield* Effect.flip(call("newer"))]).toMatchObject([3, full])
  yield* a.run(Storage.forget(jobKey))
  expect(yield* call("newer")).toBe(4)
})

onTestClock("results count towards maxBytes, and finished work is recorded even past it", function* () {
  const a = yield* start(MemoryStorage.layer({ maxBytes: 10_000, retention: "1 second" }))
  const call = (key: string, result: string) =>
    a.run(withIdempotency(Effect.succeed(result), { ...job, key, success: Schema.String }))
  for (const round of range(20)) {
    yield* call(`large${round}`, "x".repeat(20_000))
    expect(yield* call(`large${round}`, "again")).toHaveLength(20_000)
    expect(yield* Effect.flip(call("small", ""))).toMatchObject(full)
    yield* TestClock.adjust("1 second")
  }
})

onTestClock("an idle store frees what has expired", function* () {
  setFlagsFromString("--expose-gc")
  const heapMegabytes = Effect.sync(() => (runInNewContext("gc")(), process.memoryUsage().heapUsed / 2 ** 20))
  const a = yield* start(MemoryStorage.layer({ retention: "1 minute" }))
  const result = Effect.succeed("x".repeat(500_000))
  yield* a.run(
    Effect.forEach(range(100), (i) => withIdempotency(result, { ...job, key: `k${i}`, success: Schema.String }), {
      discard: true
    })
  )
  const filled = yield* heapMegabytes
  yield* TestClock.adjust("1 minute")
  const pause = Effect.promise(() => new Promise((resolve) => setTimeout(resolve, 250)))
  expect(yield* eventually(Effect.zipRight(pause, heapMegabytes), (now) => now < filled - 40)).toBeLessThan(filled - 40)
})

onTestClock("each Layer is a store of its own, and checks its capacity", function* () {
  const [a, b, handler] = [yield* start(MemoryStorage.layer()), yield* start(MemoryStorage.layer()), counter()]
  expect(yield* Effect.forEach([a, b, a], (on) => on.run(withIdempotency(handler.next, numbered)))).toEqual([1, 2, 1])
  for (const name of ["maxKeys", "maxBytes"])
    expect(yield* defectOf(start(MemoryStorage.layer({ [name]: 0 })))).toContain(name)
})
