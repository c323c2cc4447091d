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
  Hash,
  HashMap,
  HashSet,
  MutableHashMap,
  MutableHashSet,
  Option,
  Redacted,
  Schema
} from "effect"
import { transformSync } from "esbuild"
import { isDeepStrictEqual } from "node:util"
import { runInNewContext, runInThisContext } from "node:vm"
import ts from "typescript"
import { digestOf } from "../../src/core/fingerprint.js"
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

const secrets = new WeakMap<object, number>()
const amount = Symbol("amount")

it("a class that keeps part of its content out of reach is refused, and the part is named", () => {
  class Pay {
    to = "a"
    #amount = 100
    total() {
      return this.#amount
    }
  }
  class Refund extends Pay {}
  class Priced extends Map {
    #cents = 1
    total() {
      return this.#cents
    }
  }
  class Declined extends Error {
    #code = 1
    code() {
      return this.#code
    }
  }
  class Sealed extends Data.Class {
    #amount = 100
    total() {
      return this.#amount
    }
  }
  class Compiled {
    to = "a"
    constructor() {
      secrets.set(this, 100)
    }
    get amount() {
      return secrets.get(this)
    }
  }
  const named = [Pay, Refund, Priced, Declined, Sealed, Compiled].map((Type) => {
    try {
      return digest({ command: new Type() })
    } catch (error) {
      return /holds a (\w+, whose \S+) cannot be read/.exec(String(error))?.[1]
    }
  })
  expect(named).toEqual([
    "Pay, whose #amount",
    "Refund, whose #amount",
    "Priced, whose #cents",
    "Declined, whose #code",
    "Sealed, whose #amount",
    "Compiled, whose amount"
  ])
})

it.each(["typescript", "esbuild"])("so is one whose private field %s has compiled away", (compiler) => {
  const source = "class Pay { to = 'a'; #amount = 100; total() { return this.#amount } }"
  const code =
    compiler === "esbuild"
      ? transformSync(source, { target: "es2020" }).code
      : ts.transpile(source, { target: ts.ScriptTarget.ES2020 })
  expect(() => digest(runInThisContext(`(() => { ${code}; return new Pay() })()`))).toThrow("cannot be read")
})

it("private methods, private statics and derived getters hide nothing", () => {
  class Pay {
    static #made = 0
    amount = 100
    colour = "#fff"
    static count() {
      return ++Pay.#made
    }
    #check() {
      return this.amount > 0
    }
    get isValid() {
      return this.#check()
    }
  }
  expect(digest(new Pay())).toBe(digest({ amount: 100, colour: "#fff" }))
})

it.each(
  Object.entries({
    "a symbol's property": (cents) => ({ to: "a", [amount]: cents }),
    "a property that is not enumerable": (cents) => Object.defineProperty({ to: "a" }, "cents", { value: cents }),
    "an inherited property": (cents) => Object.assign(Object.create({ cents }), { to: "a" }),
    "an error's cause": (cents) => new Error("no", { cause: cents }),
    "an AggregateError's errors": (cents) => new AggregateError([cents], "no"),
    "an array's property": (cents) => Object.assign([1], { cents }),
    "a Map's property": (cents) => Object.assign(new Map(), { cents }),
    "a Date's property": (cents) => Object.assign(new Date(0), { cents }),
    "an iterable's field": (cents) =>
      new (class {
        items = [1]
        cents = cents;
        [Symbol.iterator]() {
          return this.items.values()
        }
      })(),
    "a field that toJSON drops": (cents) =>
      new (class {
        to = "a"
        cents = cents
        toJSON() {
          return { to: this.to }
        }
      })(),
    "a field that toJSON masks": (cents) =>
      new (class {
        card = String(cents)
        toJSON() {
          return { card: "****" }
        }
      })()
  })
)("%s counts", (_, make) => {
  expect(digest(make(100))).toBe(digest(make(100)))
  expect(digest(make(100))).not.toBe(digest(make(99_999)))
})

it("links back to a parent, or along a list, are no content", () => {
  const parent = { children: [] as Array<object> }
  parent.children.push(Object.defineProperty({ n: 1 }, "parent", { value: parent }))
  expect(digest(parent)).toBe(digest({ children: [{ n: 1 }] }))
  class List {
    head = { item: 1, list: this };
    *[Symbol.iterator]() {
      yield this.head.item
    }
  }
  expect(digest(new List())).toBe(digest([1]))
})

it("equal values agree across realms, insertion orders and cached hashes", () => {
  const source =
    "({ at: new Date(5), map: new Map([[1, 2]]), set: new Set([1]), bytes: Uint8Array.of(1), list: [/a/] })"
  expect(digest(runInNewContext(source))).toBe(digest(runInThisContext(source)))
  expect(digest(MutableHashMap.make([1, 1], [2, 2]))).toBe(digest(MutableHashMap.make([2, 2], [1, 1])))
  expect(digest(MutableHashSet.make(1, 2))).toBe(digest(MutableHashSet.make(2, 1)))
  const hashed = Data.struct({ amount: 1 })
  Hash.hash(hashed)
  expect(digest(hashed)).toBe(digest({ amount: 1 }))
})

it("a getter that loads a relation, as an ORM's row may have, is not run", () => {
  const loaded: Array<object> = []
  const load = (row: object) => loaded.push(row)
  class Order {
    id = 1
    declare customerCache: unknown
    get customer() {
      return (this.customerCache ??= load(this))
    }
  }
  expect([digest(new Order()), loaded]).toEqual([digest({ id: 1 }), []])
})

it("a Map, Set or Date behind a proxy, as in a reactive store, agrees with the plain one", () => {
  const proxied = (target: object) =>
    new Proxy(target, {
      get: (_, name) => (typeof target[name] === "function" ? target[name].bind(target) : target[name])
    })
  for (const value of [new Map([[1, 2]]), new Set([2, 1]), new Date(5)]) {
    expect(digest(proxied(value))).toBe(digest(value))
  }
})

it("a protobuf message's inherited defaults and MobX's bookkeeping are not content", () => {
  const fields = { $typeName: "shop.Order", to: "a" }
  expect(digest(Object.assign(Object.create({ to: "", cents: 0 }), fields))).toBe(digest(fields))
  const observed = Object.defineProperty({ ...fields }, Symbol("mobx administration"), { value: { notify() {} } })
  expect(digest(observed)).toBe(digest(fields))
})
