import { expect, it } from "@effect/vitest"
import {
  BigDecimal,
  Chunk,
  Data,
  DateTime,
  Duration,
  Effect,
  Either,
  FastCheck,
  HashMap,
  HashSet,
  Option,
  Redacted,
  Schema
} from "effect"
import { isDeepStrictEqual } from "node:util"
import { digestOf } from "../../src/guard/fingerprint.js"
import { forAll } from "../support/properties.js"

const digest = (value: unknown) => digestOf([value])

const values = FastCheck.letrec((tie) => {
  const items = FastCheck.array(tie("value"), { maxLength: 3 })
  const name = FastCheck.constantFrom("a", "b", 'a":1,"b', "__proto__", "toJSON")
  const entries = FastCheck.array(FastCheck.tuple(name, tie("value")), { maxLength: 3 })
  const leaves = [null, true, 1, 1n, NaN, "", "1", "1n", "null", "Date(1)", ",", new Date(1), Uint8Array.of(1)]
  return {
    value: FastCheck.oneof(
      { maxDepth: 3 },
      FastCheck.constantFrom<unknown>(...leaves),
      items,
      entries.map(Object.fromEntries),
      entries.map((pairs) => new Map(pairs)),
      items.map((members) => new Set(members))
    )
  }
}).value

const reversed = (value: unknown): unknown => {
  const flip = (pairs: Iterable<[unknown, unknown]>) =>
    Array.from(pairs, ([key, item]) => [key, reversed(item)] as const).reverse()
  if (Array.isArray(value)) return value.map(reversed)
  if (value instanceof Map) return new Map(flip(value))
  if (value instanceof Set) return new Set([...value].reverse())
  return value?.constructor === Object ? Object.fromEntries(flip(Object.entries(value))) : value
}

it("the order of properties, Map entries and Set members does not matter", () =>
  forAll(values, (value) => expect(digest(reversed(value))).toBe(digest(value))))

it("values with one fingerprint are equal", () => {
  const seen = new Map<unknown, unknown>()
  let repeats = 0
  forAll(
    values,
    (value) => {
      if (!seen.has(digest(value))) return seen.set(digest(value), value)
      repeats++
      expect(isDeepStrictEqual(seen.get(digest(value)), value)).toBe(true)
    },
    5000
  )
  expect(Math.min(repeats, seen.size)).toBeGreaterThan(500)
})

it("what JSON would blur stays apart", () => {
  const apart = [
    [{}, [], new Map(), new Set(), null, undefined, NaN, Infinity, new Date(NaN), Option.none(), new Uint8Array()],
    [
      1,
      "1",
      1n,
      [1],
      { 0: 1 },
      Uint8Array.of(1),
      new Set([1]),
      new Map([[0, 1]]),
      Option.some(1),
      Either.left(1),
      Either.right(1)
    ],
    [
      new Date(0),
      new Date(1),
      new Date(0).toJSON(),
      Duration.millis(1),
      Duration.nanos(1n),
      BigDecimal.make(1n, 0),
      BigDecimal.make(1n, 1)
    ],
    [
      Redacted.make("a"),
      Redacted.make("b"),
      "a",
      Option.some(Redacted.make("a")),
      Option.some(Redacted.make("b")),
      "\ud800",
      "\ufffd"
    ],
    [
      new URL("https://a.example"),
      new URL("https://b.example"),
      /a/,
      /a/i,
      new Error("a"),
      new Error("b"),
      [1, 2],
      [2, 1]
    ]
  ].flat()
  expect(new Set(apart.map(digest)).size).toBe(apart.length)
})

it("one value in another wrapping is the same input", () => {
  class Pay extends Schema.Class<Pay>("Pay")({ amount: Schema.Number }) {}
  const groups = [
    [
      { amount: 1 },
      { amount: 1, note: undefined },
      new Pay({ amount: 1 }),
      Data.struct({ amount: 1 }),
      Object.assign(Object.create(null), { amount: 1 })
    ],
    [Uint8Array.of(2), Buffer.from([1, 2, 3]).subarray(1, 2), Uint8Array.of(2).buffer],
    [new Map([[1, 2]]), HashMap.make([1, 2])],
    [new Set([1, 2]), HashSet.make(2, 1)],
    [[1], Chunk.of(1)],
    [new Date(5), DateTime.unsafeMake(5)],
    [Duration.seconds(1), Duration.nanos(1_000_000_000n)],
    [BigDecimal.make(10n, 1), BigDecimal.make(1n, 0)]
  ]
  for (const group of groups) expect(new Set(group.map(digest)).size).toBe(1)
})

it("what cannot be read is refused, not blurred", () => {
  const cycle: Record<string, unknown> = {}
  cycle.left = cycle.right = cycle
  for (const value of [
    cycle,
    () => 1,
    Symbol("s"),
    Promise.resolve(1),
    new WeakMap(),
    [1].values(),
    Effect.succeed(1)
  ]) {
    expect(() => digest(value)).toThrow("The fingerprint holds")
  }
})
