import { expect } from "@effect/vitest"
import { Duration, Effect, Fiber, Schema, TestClock } from "effect"
import { withIdempotency } from "effect-idempotency"
import { randomBytes } from "node:crypto"
import { counter, defectOf, gate, job, jobKey, numbered } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock, reaches } from "../support/scenario.js"

const durations = ["claimTtl", "retention", "wait", "grace", "maxRun"] as const

onEveryStorage("a senseless duration is refused by name before anything runs", function* ({ tapped, worker }) {
  const [a, handler] = [yield* tapped(), counter()]
  const zeros = [Duration.zero, "0 seconds", Duration.millis(-1), Duration.millis(NaN)]
  const refused = [
    ...durations.flatMap((name) => [300, NaN, 5n, null, "-1 seconds", "NaN seconds", "soon"].map((bad) => [name, bad])),
    ...["claimTtl", "retention", "maxRun"].flatMap((name) => zeros.map((zero) => [name, zero])),
    ["claimTtl", Duration.infinity],
    ...[0, -1, 1.5, NaN, "1"].map((bad) => ["maxResultBytes", bad])
  ] as Array<[string, unknown]>
  for (const [name, bad] of refused) {
    expect(yield* defectOf(a.run(withIdempotency(handler.run, { ...job, [name]: bad })))).toMatch(`${name} must be`)
  }
  expect([handler.runs, a.link.sent]).toEqual([0, []])
  expect(yield* defectOf(worker({ retention: 300 as never }))).toMatch("retention must be")
  expect(yield* defectOf(worker({ timeout: Duration.infinity }))).toMatch("timeout must be finite")
})

onEveryStorage("fractional, huge and infinite durations mean the same everywhere", function* ({ worker }) {
  const a = yield* worker()
  const lifetimeOf = (key: string, retention: never) =>
    a
      .run(
        withIdempotency(Effect.void, { name: null, key, retention, claimTtl: "36500 days", maxRun: Duration.infinity })
      )
      .pipe(
        Effect.zipRight(a.run(entryOf(`idempotency:effect:${key}`))),
        Effect.map((entry) => (entry!.expiresAt?.getTime() ?? Infinity) - entry!.since!.getTime())
      )
  const expected = [
    ["1.5 hours", 5_400_000],
    [" 2 Days ", 172_800_000],
    ["36500 days", 3_153_600_000_000]
  ] as const
  // Redis reads its clock once for the record and once for the expiry.
  for (const [text, millis] of expected)
    expect(Math.abs((yield* lifetimeOf(text, text as never)) - millis)).toBeLessThan(5000)
  expect(yield* lifetimeOf("long", "99999 weeks" as never)).toBe(Infinity)
  expect(yield* lifetimeOf("infinite", Duration.infinity as never)).toBe(Infinity)
  expect(
    yield* a.run(withIdempotency(Effect.succeed(1), { ...numbered, retention: "1 nanos", claimTtl: "100000.5 millis" }))
  ).toBe(1)
  yield* a.run(reaches(jobKey, undefined))
})

onEveryStorage("any text of up to 1,024 bytes is a key of its own", function* ({ worker }) {
  const [a, handler] = [yield* worker(), counter()]
  const noise = () => randomBytes(512).toString("hex")
  const keys = [
    " ",
    "a",
    "A",
    "a ",
    "é",
    "e\u0301",
    "注文😀",
    "a:b",
    "a%3Ab",
    "{a}",
    "*",
    "NULL",
    "a\nb",
    `'); DROP TABLE x; --"\\`
  ]
  keys.push(noise(), "😀".repeat(256), ":".repeat(1024), `${":".repeat(1023)}%`)
  const name = noise()
  const all = a.run(Effect.forEach(keys, (key) => withIdempotency(handler.next, { ...numbered, name, key })))
  expect([yield* all, yield* all]).toEqual(Array(2).fill(keys.map((_, index) => index + 1)))
})

onTestClock("a key that cannot be stored is InvalidKey, and nothing runs", function* ({ tapped }) {
  const [a, handler] = [yield* tapped(), counter()]
  const problems = [
    ["", "is empty"],
    [7, "not a string"],
    [{ id: "a" }, "not a string"],
    ["x".repeat(1025), "1,024 bytes"],
    ["€".repeat(342), "1,024 bytes"],
    ["x".repeat(1e7), "1,024 bytes"],
    ["a\0b", "NUL"],
    ["a\ud800", "lone surrogate"],
    [Effect.succeed(""), "is empty"]
  ] as Array<[string, string]>
  for (const [key, problem] of problems) {
    const error = yield* Effect.flip(a.run(withIdempotency(handler.run, { ...job, key })))
    expect(error).toMatchObject({ _tag: "InvalidKey", part: "key", handlerRan: false, next: "dead-letter" })
    expect(error.message).toContain(problem)
    expect(error.message.length).toBeLessThan(300)
  }
  expect(yield* Effect.flip(a.run(withIdempotency(handler.run, { ...job, key: Effect.fail("no key") })))).toBe("no key")
  expect([handler.runs, a.link.sent]).toEqual([0, []])
})

onTestClock("any other misused option is a defect that names it", function* ({ tapped }) {
  const [a, handler] = [yield* tapped(), counter()]
  const misuses = {
    name: [undefined, "", 7],
    success: [{}, "String", null],
    failure: [{}, null],
    transaction: [true, "inside"],
    fingerprint: [() => 1]
  }
  for (const [name, values] of Object.entries(misuses)) {
    for (const bad of values)
      expect(yield* defectOf(a.run(withIdempotency(handler.run, { ...job, [name]: bad })))).toContain(name)
  }
  expect([handler.runs, a.link.sent]).toEqual([0, []])
  expect(yield* defectOf(withIdempotency(handler.run, job))).toContain("effect-idempotency/Storage")
})

onTestClock("a Layer's options are the defaults, and a call's own win", function* ({ worker }) {
  const a = yield* worker({
    claimTtl: "1 minute",
    retention: "1 day",
    wait: "0 millis",
    grace: "0 millis",
    maxResultBytes: 2
  })
  const door = yield* gate
  const call = yield* Effect.fork(a.run(withIdempotency(door.pass, job)))
  yield* door.reached
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ expiresAt: new Date(60_000) })
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.void, job)))).toMatchObject({ _tag: "InFlight" })
  yield* Fiber.interrupt(call)

  const text = { name: null, success: Schema.String, retention: undefined }
  yield* a.run(withIdempotency(Effect.succeed("abc"), { ...text, key: "layer" }))
  yield* a.run(
    withIdempotency(Effect.succeed("abc"), { ...text, key: "own", retention: Duration.infinity, maxResultBytes: 5 })
  )
  expect(yield* a.run(entryOf("idempotency:effect:layer"))).toMatchObject({
    expiresAt: new Date(86_400_000),
    outcome: { _tag: "Unavailable" }
  })
  yield* TestClock.adjust("2 days")
  expect(yield* a.run(entryOf("idempotency:effect:own"))).toMatchObject({ outcome: { value: "abc" } })
})
