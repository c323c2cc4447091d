import { Effect, FastCheck as fc, Stream } from "effect"
import { describe, expect, it } from "vitest"
import { partsOf } from "../../src/compat/keepBody.js"
import { canonicalJson as sliced } from "../../src/http/fingerprint/json.js"
import { parseKey } from "../../src/http/rules.js"

const canonicalJson = (text: string) => {
  const work = sliced(text)
  for (let next = work.next(); ; next = work.next()) if (next.done) return next.value
}

const runs = { seed: 4, numRuns: 3000 }

const parses = (text: string) => {
  try {
    JSON.parse(text)
    return true
  } catch {
    return false
  }
}

const escaped = (text: string) =>
  `"${text.replace(/./gs, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`)}"`

/** The same value as another encoder might write it. */
const respell = (value): string => {
  if (typeof value === "string") return escaped(value)
  if (typeof value === "number") return value.toExponential().toUpperCase()
  if (Array.isArray(value)) return `[ ${value.map(respell).join(" ,\t")}\r\n]`
  if (typeof value !== "object" || value === null) return String(value)
  const members = Object.entries(value).map(([name, item]) => `${escaped(name)} : ${respell(item)}`)
  return `{\n${members.reverse().join(", ")} }`
}

describe("canonical JSON", () => {
  it("keeps a value, and gives every spelling of it one form", () => {
    const property = fc.property(fc.jsonValue({ stringUnit: "binary" }), (value) => {
      const text = JSON.stringify(value)
      const form = canonicalJson(text)!
      expect(JSON.parse(form)).toEqual(JSON.parse(text))
      expect(canonicalJson(respell(value))).toBe(form)
    })
    fc.assert(property, runs)
  })

  it("accepts just what JSON.parse accepts, of damaged documents", () => {
    const verdicts = { true: 0, false: 0 }
    const damage = fc.constantFrom(...'{}[]",:\\/ \t\n\0\u00a0-+.eE019utn', "")
    const property = fc.property(fc.json(), fc.nat(), fc.nat(2), damage, (json, place, cut, insert) => {
      const at = place % (json.length + 1)
      const text = json.slice(0, at) + insert + json.slice(at + cut)
      verdicts[String(parses(text))]++
      expect(canonicalJson(text) !== undefined).toBe(parses(text))
    })
    fc.assert(property, { ...runs, numRuns: 10_000 })
    expect(Math.min(verdicts.true, verdicts.false)).toBeGreaterThan(1000)
  })

  it("tells any two numbers apart, and no two spellings of one", () => {
    const property = fc.property(fc.bigInt({ min: 1n }), fc.nat(40), (integer, zeros) => {
      const form = canonicalJson(`${integer}`)
      expect(canonicalJson(`${integer + 1n}`)).not.toBe(form)
      expect(canonicalJson(`${integer}${"0".repeat(zeros)}e-${zeros}`)).toBe(form)
      expect(canonicalJson(`0.${"0".repeat(zeros)}${integer}E+${zeros + `${integer}`.length}`)).toBe(form)
    })
    fc.assert(property, runs)
    expect(canonicalJson("1e9007199254740993")).not.toBe(canonicalJson("1e9007199254740992"))
  })

  it("keeps the order of a repeated name's values, and stops at 500 levels", () => {
    expect(canonicalJson('{"b":2,"a":4200,"b":1}')).toBe('{"a":42e2,"b":2,"b":1}')
    const nested = (depth: number) => "[".repeat(depth) + "]".repeat(depth)
    expect([canonicalJson(nested(500)), canonicalJson(nested(501))]).toEqual([nested(500), undefined])
  })
})

it("comes to the end of any damaged multipart body", async () => {
  const file = 'content-disposition: form-data; name="a"; filename="f"\r\n\r\n'
  const pieces = fc.array(fc.constantFrom("\r\n--x", "\r\n--x--", "\r\n", "--", "a", file, `\r\n--x\r\n${file}`), {
    maxLength: 12
  })
  let files = 0
  const property = fc.asyncProperty(pieces, async (chosen) => {
    const drained = Stream.runForEach(
      partsOf(Buffer.from(chosen.join("")), "multipart/form-data; boundary=x"),
      (part) => (part._tag === "File" ? Effect.tap(Stream.runDrain(part.content), () => files++) : Effect.void)
    )
    await Effect.runPromise(Effect.timeout(Effect.either(drained), "30 seconds"))
  })
  await fc.assert(property, { ...runs, numRuns: 500 })
  expect(files).toBeGreaterThan(50)
})

describe("the key header", () => {
  it.each([
    ["8e03978e-40d5", "8e03978e-40d5"],
    ["  order 42 ", "order 42"],
    ["dGVzdA==;x", "dGVzdA==;x"],
    ['" a, b "', " a, b "],
    ['"a\\"b\\\\"', 'a"b\\'],
    ['"a";note=1', "a"],
    [`"${"\\\\".repeat(255)}"`, "\\".repeat(255)]
  ])("reads %s", (value, key) => expect(parseKey(value, true)).toBe(key))

  it.each(['"', '"a', '"a"b', '"a\\n"', '"a\tb"', '"a";', "a\u007f", " ", `"${"a".repeat(256)}"`])(
    "refuses %j",
    (value) => expect(parseKey(value, false)).toMatchObject({ reason: "invalid-key" })
  )
})
