import { expect } from "@effect/vitest"
import { Cause, Effect, Exit, Option, Schema } from "effect"
import { withIdempotency } from "effect-idempotency"
import { counter, Declined, gate, job, jobKey, numbered } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock } from "../support/scenario.js"

const never = Effect.dieMessage("The handler ran a second time")

onEveryStorage("a replay equals the result", function* ({ worker }) {
  const [a, b] = [yield* worker(), yield* worker()]
  const Rich = Schema.Struct({
    at: Schema.Date,
    total: Schema.BigInt,
    bytes: Schema.Uint8ArrayFromBase64,
    note: Schema.Option(Schema.String),
    lines: Schema.Array(Schema.Number)
  })
  const rich = { at: new Date(1e12), total: 2n ** 70n, bytes: Uint8Array.of(0, 255), note: Option.some("é"), lines: [] }
  const cases: Array<[Schema.Schema.AnyNoContext, unknown]> = [
    [Rich, rich],
    [Schema.Number, 0.1 + 0.2],
    [Schema.Null, null],
    [Schema.UndefinedOr(Schema.String), undefined],
    ...["", "?", "!", "a|b|c", `'"\\{},NULL`, "\0\ud800\n😀"].map((text) => [Schema.String, text] as never)
  ]
  for (const [index, [success, value]] of cases.entries()) {
    const options = { name: "job", key: `k${index}`, success }
    expect(yield* a.run(withIdempotency(Effect.succeed(value), options))).toBe(value)
    expect(yield* b.run(withIdempotency(never, options))).toEqual(value)
  }
})

onEveryStorage("a result that cannot be stored goes to the first caller, and spends the key", function* (store) {
  const a = yield* store.worker()
  const cycle: Array<unknown> = []
  cycle.push(cycle)
  const cases: Array<[Schema.Schema.AnyNoContext, unknown]> = [
    [Schema.Int, 1.5],
    [Schema.Number, NaN],
    [Schema.Unknown, new Map([[1, 2]])],
    [Schema.Unknown, { total: 1n }],
    [Schema.Unknown, cycle],
    [Schema.String, "x".repeat(2 ** 20 - 1)]
  ]
  for (const [index, [success, value]] of cases.entries()) {
    const options = { name: "job", key: `k${index}`, success }
    expect(yield* a.run(withIdempotency(Effect.succeed(value), options))).toBe(value)
    const error = yield* Effect.flip(a.run(withIdempotency(never, options)))
    expect(error).toMatchObject({ _tag: "ResultUnavailable", reason: "notStored", handlerRan: false, next: "ack" })
  }
  expect(store.logs.map(({ level }) => level)).toEqual(cases.map(() => "WARN"))
})

onEveryStorage("a result of exactly 1 MiB is stored", function* ({ worker }) {
  const [a, text, options] = [yield* worker(), "x".repeat(2 ** 20 - 2), { ...job, success: Schema.String }]
  yield* a.run(withIdempotency(Effect.succeed(text), options))
  expect((yield* a.run(withIdempotency(never, options))) === text).toBe(true)
})

onTestClock("maxResultBytes counts bytes, not characters", function* ({ worker }) {
  const a = yield* worker()
  const replayOf = (key: string) => {
    const call = withIdempotency(Effect.succeed(key), { ...job, key, success: Schema.String, maxResultBytes: 8 })
    return a.run(Effect.zipRight(call, Effect.merge(call)))
  }
  expect(yield* replayOf("€€")).toBe("€€")
  expect(yield* replayOf("€€a")).toMatchObject({ _tag: "ResultUnavailable" })
})

onEveryStorage("a stored result that no longer fits its Schema is never a second run", function* ({ worker }) {
  const a = yield* worker()
  yield* a.run(withIdempotency(Effect.succeed(1), numbered))
  const error = yield* Effect.flip(a.run(withIdempotency(never, { ...job, success: Schema.String })))
  expect(error).toMatchObject({ _tag: "ResultUnavailable", key: jobKey, reason: "undecodable" })
  expect(yield* a.run(withIdempotency(never, job))).toBeUndefined()
})

onEveryStorage("a passing error is retried, and a final error is replayed", function* ({ worker }) {
  const [a, b, handler, options] = [yield* worker(), yield* worker(), counter(), { ...job, failure: Declined }]
  const charge = Effect.flatMap(handler.next, (run) => Effect.fail(run === 1 ? "busy" : new Declined({ code: "51" })))
  expect(yield* Effect.flip(a.run(withIdempotency(charge, options)))).toBe("busy")
  for (const on of [a, b]) {
    const error = yield* Effect.flip(on.run(withIdempotency(charge, options)))
    expect(error).toBeInstanceOf(Declined)
    expect(error).toMatchObject({ code: "51" })
  }
  // A guard that cannot decode the error must not take the key for a success.
  expect(Exit.isFailure(yield* Effect.exit(b.run(withIdempotency(handler.run, job))))).toBe(true)
  expect(handler.runs).toBe(2)
})

onTestClock("a final error beside a defect or a passing error releases", function* ({ worker }) {
  const [a, declined] = [yield* worker(), Cause.fail(new Declined({ code: "51" }))]
  for (const other of [Cause.die("bug"), Cause.fail("busy")]) {
    const handler = Effect.failCause(Cause.parallel(declined, other))
    yield* Effect.exit(a.run(withIdempotency(handler, { ...job, failure: Declined })))
    expect(yield* a.run(entryOf(jobKey))).toBeUndefined()
  }
})

onTestClock("a final error that is too large to store spends the key", function* ({ worker }) {
  const a = yield* worker()
  const call = withIdempotency(new Declined({ code: "51" }), { ...job, failure: Declined, maxResultBytes: 4 })
  expect(yield* Effect.flip(a.run(call))).toBeInstanceOf(Declined)
  expect(yield* Effect.flip(a.run(call))).toMatchObject({ _tag: "ResultUnavailable", reason: "notStored" })
})

onTestClock("a failure Schema that throws on an error treats it as a passing one", function* ({ worker }) {
  const a = yield* worker({ grace: "0 millis" })
  const failure = Schema.Any.pipe(Schema.filter((error) => error.card.declined === true))
  expect(yield* Effect.exit(a.run(withIdempotency(Effect.fail("busy"), { ...job, failure })))).toEqual(
    Exit.fail("busy")
  )
  expect(yield* a.run(entryOf(jobKey))).toBeUndefined()
})

onTestClock("an inner guard's retryable error is never final, however loose the Schema", function* ({ worker }) {
  const [a, door] = [yield* worker({ wait: "0 millis" }), yield* gate]
  const inner = withIdempotency(door.pass, { ...job, name: "inner" })
  yield* Effect.fork(a.run(inner))
  yield* door.reached
  const outer = withIdempotency(inner, { ...job, failure: Schema.Struct({ _tag: Schema.String }) })
  expect(yield* Effect.flip(a.run(outer))).toMatchObject({ _tag: "InFlight" })
  expect(yield* a.run(entryOf(jobKey))).toBeUndefined()
})
