import { expect, it } from "@effect/vitest"
import { Duration, Either, FastCheck } from "effect"
import { toMillis } from "../../src/core/options.js"
import { forAll, textOf } from "../support/properties.js"

const units = { milli: 1, second: 1000, minute: 60_000, hour: 3_600_000, day: 86_400_000, week: 604_800_000 }

it("a duration in any unit, case and spacing is its milliseconds, rounded up", () => {
  const space = FastCheck.constantFrom("", " ", "\t ")
  const inputs = FastCheck.tuple(
    FastCheck.integer({ min: 1, max: 5000 }),
    FastCheck.constantFrom(...Object.entries(units)),
    FastCheck.constantFrom("", "s", "S"),
    space
  )
  forAll(inputs, ([sixteenths, [unit, millis], plural, gap]) => {
    expect(toMillis("wait", `${gap}${sixteenths / 16} ${gap}${unit}${plural}${gap}` as never)).toBe(
      Math.ceil((sixteenths * millis) / 16)
    )
  })
})

it("anything else gives whole milliseconds that a store can take, or an error that names the option", () => {
  const number = textOf(["0", "1", "9".repeat(20), ".", "-", "+", "e", "Infinity", "NaN"], 3)
  const text = FastCheck.tuple(
    number,
    FastCheck.constantFrom(" nanos", " micros", " millis", " weeks", " years", "s", "")
  ).map((parts) => parts.join(""))
  const inputs = FastCheck.oneof(
    text,
    FastCheck.double().map(Duration.millis),
    FastCheck.bigInt().map(Duration.nanos),
    FastCheck.anything({ withNullPrototype: true, maxDepth: 1 })
  )
  const seen = new Set<string>()
  forAll(
    inputs,
    (input) => {
      const result = Either.try(() => toMillis("claimTtl", input as never))
      seen.add(result._tag)
      if (Either.isLeft(result)) return expect((result.left as Error).message).toMatch(/^claimTtl must be/)
      expect(Number.isInteger(result.right) && result.right > 0 && result.right <= 36_500 * units.day).toBe(true)
      expect(Duration.isDuration(input) || /^\d/.test(input as string)).toBe(true)
    },
    3000
  )
  expect(seen.size).toBe(2)
})
