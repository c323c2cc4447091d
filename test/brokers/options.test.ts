import { Effect, Redacted, Schema } from "effect"
import * as Amqp from "effect-idempotency/amqp"
import * as BullMq from "effect-idempotency/bullmq"
import * as Nats from "effect-idempotency/nats"
import { describe, expect, it } from "vitest"

// No Layer is built here, so nothing connects.
const handler = () => Effect.void
const usual = { subscriber: "billing", payload: Schema.Unknown }
const bullMq = (options: object) => BullMq.layerConsumer(handler, { connection: {}, queue: "q", ...usual, ...options })
const nats = (options: object) =>
  Nats.layerConsumer(handler, { connection: {}, stream: "S", consumer: "c", ...usual, ...options })
const amqp = (options: object) =>
  Amqp.layerConsumer(handler, { connection: "amqp://127.0.0.1", queue: "q", ...usual, ...options })

describe.each([
  ["BullMQ", bullMq],
  ["JetStream", nats],
  ["RabbitMQ", amqp]
])("a consumer of %s", (_, consumer) => {
  it.each([
    ["subscriber", undefined],
    ["payload", undefined],
    ["format", "xml"],
    ["inbox", "yes"],
    ["concurrency", 0],
    ["attempts", 1.5],
    ["minBackoff", 300],
    ["maxBackoff", "-1 seconds"],
    ["grace", 10],
    ["claimTtl", "0 seconds"],
    ["failure", {}],
    ["transaction", "outside"],
    ["connection", undefined]
  ])("refuses %s: %j at once, by name", (option, value) => {
    expect(() => consumer({ [option]: value })).toThrow(option)
  })

  it("has the queue tier's keys, or the inbox's", () => {
    expect(consumer({}).keyOf({ id: "m-1", source: "shop" })).toBe("idempotency:queue:billing:shop:m-1")
    expect(consumer({ inbox: true }).keyOf({ id: "m-1", source: undefined })).toBe("idempotency:inbox:billing:m-1")
    expect(() => consumer({}).keyOf({ id: "m-1" })).toThrow("keyOf needs the message's source")
    expect(consumer({}).keyOf({ id: "m-1", payload: 1, raw: {} })).toBe("idempotency:queue:billing:m-1")
    expect(consumer({ source: null }).keyOf({ id: "m-1" })).toBe("idempotency:queue:billing:m-1")
  })
})

it("refuses names that the broker cannot take", () => {
  expect(() => bullMq({ queue: "" })).toThrow("queue")
  expect(() => bullMq({ queue: "a:b" })).toThrow('cannot hold ":"')
  expect(() => bullMq({ format: "bytes" })).toThrow("format")
  expect(() => nats({ stream: undefined })).toThrow("stream")
  expect(() => nats({ deadLetters: "dead.>" })).toThrow("deadLetters")
  expect(() => amqp({ queue: "q".repeat(250) })).toThrow(".dead-letters")
  expect(() => Amqp.layerPublisher({ connection: "amqp://127.0.0.1", exchange: "é".repeat(128) })).toThrow("exchange")
})

it("refuses a bad AMQP URL without quoting it", () => {
  expect(() => amqp({ connection: Redacted.make("http://user:secret@127.0.0.1") })).toThrow(/^connection(?!.*secret)/)
})
