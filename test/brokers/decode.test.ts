import { Effect, Either, Schema } from "effect"
import { expect, it } from "vitest"
import { decoder } from "../../src/brokers/shared/decode.js"

it.each([
  [Schema.Number, "s3cret", "Expected number"],
  [Schema.String, undefined, "is missing"],
  [Schema.NumberFromString, "s3cret", "is not valid"],
  [Schema.parseJson(), "s3cret", "is not valid"],
  [Schema.StringFromHex, "s3cret", "is not valid"]
])("says where a message does not fit, and never quotes it (%#)", (card, value, problem) => {
  const decode = decoder({ subscriber: "billing", payload: Schema.Struct({ card }) } as never)
  const body = Buffer.from(JSON.stringify({ card: value }))
  const decoded = Effect.runSync(
    decode({ raw: null, body, marked: false, plain: { id: "m-1" } }) as Effect.Effect<unknown>
  )
  expect(decoded).toEqual(Either.left(`The message does not fit its Schema at card: ${problem}`))
})
