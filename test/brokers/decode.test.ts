import { Effect, Either, Schema } from "effect"
import { expect, it } from "vitest"
import { decoder } from "../../src/brokers/consumer/decode.js"

it.each([
  [Schema.Number, "s3cret", "Expected number"],
  [Schema.String, undefined, "is missing"],
  [Schema.NumberFromString, "s3cret", "is not valid"],
  [Schema.parseJson(), "s3cret", "is not valid"],
  [Schema.StringFromHex, "s3cret", "is not valid"]
])("says where a message does not fit, and never quotes it (%#)", (card, value, problem) => {
  const decode = decoder({ subscriber: "billing", payload: Schema.Struct({ card }) } as never, "q")
  const body = Buffer.from(JSON.stringify({ card: value }))
  const decoded = Effect.runSync(decode({ id: "m-1", body, raw: null }) as Effect.Effect<unknown>)
  expect(decoded).toEqual(Either.left(`The message does not fit its Schema at card: ${problem}`))
})

const long = "1790000000000000001"
const decodeText = (payload: Schema.Schema.Any, json: string) => {
  const decode = decoder({ subscriber: "billing", payload } as never, "q")
  const delivery = { id: "m-1", body: Buffer.from(json), raw: null }
  return Either.map(
    Effect.runSync(decode(delivery) as ReturnType<typeof decode> & Effect.Effect<unknown>),
    (message) => message.payload
  )
}

class Event extends Schema.Class<Event>("Event")({ id: Schema.NonEmptyString }) {}

it.each<[Schema.Schema.Any, string, unknown]>([
  [Schema.String, long, long],
  [Schema.String, `-${long}.00`, `-${long}`],
  [Schema.Array(Schema.BigInt), `[1,"2",9007199254740992,\n${long}]`, [1n, 2n, 2n ** 53n, BigInt(long)]],
  [Schema.Array(Schema.PositiveBigIntFromSelf), `[1,9007199254740993]`, [1n, 2n ** 53n + 1n]],
  [Schema.Array(Schema.Union(Schema.Number, Schema.String)), `[1,${long}]`, [1, long]],
  [Schema.NullOr(Event), `{"id":${long}}`, new Event({ id: long })],
  [Schema.Struct({ id: Schema.optionalWith(Schema.String, { default: () => "" }) }), `{"id":${long}}`, { id: long }],
  [Schema.Record({ key: Schema.String, value: Schema.String }), `{"a":1,"a":${long}}`, { a: long }],
  [
    Schema.Unknown,
    `[${long},"a ${long}",${2 ** 60},1.2345678901234567e+20]`,
    [BigInt(long), `a ${long}`, 2 ** 60, 1.2345678901234567e20]
  ],
  [Schema.Struct({ n: Schema.Number }), `{"n":${2 ** 60},"ignored":${long}}`, { n: 2 ** 60 }]
])("rounds no integer (%#)", (payload, json, expected) => {
  expect(decodeText(payload, json)).toEqual(Either.right(expected))
})

it.each<[Schema.Schema.Any, string, string]>([
  [Schema.Int, long, "a number would round"],
  [Schema.NullOr(Schema.Number), "9007199254740993", "a number would round"],
  [Schema.BigIntFromNumber, long, "a number would round"],
  [Schema.NumberFromString, long, "Expected string"],
  [Schema.String, "42", "Expected string"],
  [Schema.BigIntFromSelf, "1.790000000000000001e18", "Expected bigint"],
  [Schema.Unknown, `[${long},]`, "not JSON"]
])("refuses what it could only guess or round (%#)", (payload, json, reason) => {
  expect(decodeText(payload, json)).toEqual(Either.left(expect.stringContaining(reason)))
})

it("keeps __proto__ as a field beside a large integer", () => {
  const payload = Either.getOrThrow(decodeText(Schema.Unknown, `{"__proto__":{"id":${long}}}`)) as object
  expect(Object.entries(payload)).toEqual([["__proto__", { id: BigInt(long) }]])
  expect(Object.getPrototypeOf(payload)).toBe(Object.prototype)
})
