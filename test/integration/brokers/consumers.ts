import { type Effect, Schema } from "effect"
import * as Amqp from "effect-idempotency/amqp"
import * as BullMq from "effect-idempotency/bullmq"
import * as Nats from "effect-idempotency/nats"

export type Message = BullMq.Message<unknown> | Nats.Message<unknown> | Amqp.Message<unknown>
export type Handler = (message: Message) => Effect.Effect<void, unknown, unknown>

const usual = (queue: string) => ({ subscriber: queue, payload: Schema.Unknown })

/** Each broker's consumer with default settings, by one signature. A queue's name is also its subscriber's. */
export const consumers = {
  bullmq: (url: string, queue: string, handler: Handler, options: object = {}) =>
    BullMq.layerConsumer(handler, { connection: { url }, queue, ...usual(queue), ...options }),
  nats: (url: string, queue: string, handler: Handler, options: object = {}) =>
    Nats.layerConsumer(handler, {
      connection: { servers: url },
      stream: queue,
      consumer: "c",
      ...usual(queue),
      ...options
    }),
  amqp: (url: string, queue: string, handler: Handler, options: object = {}) =>
    Amqp.layerConsumer(handler, { connection: url, queue, ...usual(queue), ...options })
}

export const publishers = {
  bullmq: (url: string) => BullMq.layerPublisher({ connection: { url } }),
  nats: (url: string) => Nats.layerPublisher({ connection: { servers: url } }),
  amqp: (url: string) => Amqp.layerPublisher({ connection: url })
}
