import { expect, it } from "@effect/vitest"
import { Arbitrary, Effect, Either, FastCheck, Layer, ManagedRuntime, Schema } from "effect"
import { withIdempotency } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { afterAll } from "vitest"
import { parseOutcome } from "../../src/core/outcome.js"
import { forAll, textOf } from "../support/properties.js"
import { collectLogs } from "../support/scenario.js"

const runtime = ManagedRuntime.make(Layer.merge(MemoryStorage.layer(), collectLogs([])))
afterAll(runtime.dispose)
let keys = 0

/** What a duplicate gets after a first run that ended as `first` does. */
const replayOf = (first: Effect.Effect<unknown, unknown>, schema: Schema.Schema.AnyNoContext) => {
  const options = { name: null, key: `k${keys++}`, success: schema, failure: schema }
  const duplicate = withIdempotency(Effect.dieMessage("A second run"), options)
  return runtime.runSync(Effect.either(Effect.zipRight(Effect.ignore(withIdempotency(first, options)), duplicate)))
}

// JSON has one zero.
const withOneZero = (value: unknown) => !/-0(?![.\d])/.test(FastCheck.stringify(value))

it("a replayed result or final error equals the first", () => {
  const Rich = Schema.Struct({
    text: Schema.String,
    amount: Schema.JsonNumber,
    total: Schema.BigInt,
    at: Schema.Date,
    bytes: Schema.Uint8ArrayFromBase64,
    note: Schema.optional(Schema.NullOr(Schema.String)),
    tags: Schema.ReadonlyMap({ key: Schema.String, value: Schema.Option(Schema.Array(Schema.Boolean)) })
  })
  forAll(
    Arbitrary.make(Rich).filter(withOneZero),
    (value) => {
      expect(Either.getOrUndefined(replayOf(Effect.succeed(value), Rich))).toEqual(value)
      expect(Either.getOrUndefined(Either.flip(replayOf(Effect.fail(value), Rich)))).toEqual(value)
    },
    200
  )
})

it("any value at all is replayed equal, or not at all", () => {
  const anything = FastCheck.anything({
    withBigInt: true,
    withDate: true,
    withMap: true,
    withSet: true,
    withTypedArray: true,
    withBoxedValues: true,
    withSparseArray: true,
    stringUnit: "binary",
    maxDepth: 2
  })
  const seen = new Set<string>()
  forAll(anything.filter(withOneZero), (value) => {
    const replay = replayOf(Effect.succeed(value), Schema.Unknown)
    seen.add(replay._tag)
    if (replay._tag === "Right") expect(replay.right).toEqual(value)
    else expect(replay.left).toMatchObject({ _tag: "ResultUnavailable", reason: "notStored" })
  })
  expect(seen.size).toBe(2)
})

it("any stored outcome parses, and only a marked one is a final error", () => {
  const seen = new Set<string>()
  forAll(
    textOf(["!", "?", "1", '"', "[", "]", "{", "}", "null", ",", " ", "\\"], 4),
    (text) => {
      const outcome = parseOutcome(text)
      seen.add(outcome._tag)
      if (outcome._tag === "Unavailable") return expect(outcome.reason === "notStored").toBe(/^!?\?$/.test(text))
      expect(outcome._tag).toBe(text[0] === "!" ? "Failure" : "Success")
      expect(outcome.value).toEqual(/^!?$/.test(text) ? undefined : JSON.parse(text.replace(/^!/, "")))
    },
    2000
  )
  expect(seen.size).toBe(3)
})
