import { it } from "@effect/vitest"
import type { ChannelModel } from "amqplib"
import { Clock, Effect, Exit, Fiber, Layer, Schema, Scope, TestClock } from "effect"
import * as Consumer from "effect-idempotency/consumer"
import * as MemoryStorage from "effect-idempotency/memory"
import { EventEmitter } from "node:events"
import { expect } from "vitest"
import { makeTransport } from "../../src/brokers/amqp/transport.js"

const settle = Effect.promise(() => new Promise(setImmediate))
const advance = (millis: number) =>
  Effect.repeatN(Effect.all([settle, TestClock.adjust(100), settle]), millis / 100 - 1)

/** Starts to close a consumer whose channel answers a cancel only when told to, and notes what it does when. */
const startClosing = Effect.fnUntraced(function* (answersClose: boolean) {
  const clock = yield* Effect.clock
  const events: Array<string> = []
  const note = (what: string) => void events.push(`${what} at ${clock.unsafeCurrentTimeMillis()}`)
  const broker = new EventEmitter()
  const channel = Object.assign(new EventEmitter(), {
    prefetch: async () => {},
    consume: async (_: string, onMessage: () => void) => (broker.on("message", onMessage), { consumerTag: "tag" }),
    cancel: () => new Promise((resolve) => broker.once("cancelled", resolve)),
    publish: (...args: Array<() => void>) => (note("copy"), args.at(-1)!()),
    ack: () => note("ack"),
    close: () => (note("close"), answersClose ? Promise.resolve(channel.emit("close")) : new Promise(() => {}))
  })
  const open = async () => channel
  const model = Object.assign(new EventEmitter(), { createChannel: open, createConfirmChannel: open })
  const dial = () => Effect.succeed({ model: model as unknown as ChannelModel, destroy: () => note("destroy") })
  const options = { subscriber: "s", payload: Schema.Number }
  const layer = Consumer.layer(makeTransport(dial, "q", undefined), () => Effect.void, options)
  const scope = yield* Scope.make()
  yield* Layer.buildWithScope(Layer.provide(layer, MemoryStorage.layer()), scope)
  const closing = yield* Effect.fork(Effect.zipRight(Scope.close(scope, Exit.void), Clock.currentTimeMillis))
  return { broker, closing, events }
})

it.effect("settles a message that was on its way at the cancel, and gives its ack time to leave", () =>
  Effect.gen(function* () {
    const { broker, events } = yield* startClosing(true)
    yield* advance(1000)
    const properties = { headers: { "x-delivery-count": 1 } }
    broker.emit("message", { content: Buffer.from("1"), fields: { redelivered: true }, properties })
    broker.emit("cancelled")
    yield* advance(1000)
    expect(events).toEqual(["copy at 1000", "ack at 1000", "close at 1500"])
  })
)

it.effect.each([
  ["the cancel", false, ["destroy at 10000"]],
  ["the channel's close", true, ["close at 0", "destroy at 10000"]]
] as const)("cuts the connection after 10 seconds if RabbitMQ does not answer %s", ([, isCancelled, expected]) =>
  Effect.gen(function* () {
    const { broker, closing, events } = yield* startClosing(false)
    yield* settle
    if (isCancelled) broker.emit("cancelled")
    yield* advance(11_000)
    expect([events, yield* Fiber.join(closing)]).toEqual([expected, 10_000])
  })
)
