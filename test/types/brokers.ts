import type { JsMsg } from "@nats-io/jetstream"
import type { Job } from "bullmq"
import { Context, Effect, Layer, Schema, type Scope } from "effect"
import type { Envelope, Storage } from "effect-idempotency"
import * as Amqp from "effect-idempotency/amqp"
import * as BullMq from "effect-idempotency/bullmq"
import * as Consumer from "effect-idempotency/consumer"
import * as Nats from "effect-idempotency/nats"
import type * as Outbox from "effect-idempotency/outbox"
import type * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { expectTypeOf } from "vitest"

class Mailer extends Context.Tag("Mailer")<Mailer, object>() {}
class Declined extends Schema.TaggedError<Declined>()("Declined", {}) {}

const Order = Schema.Struct({ ref: Schema.String, at: Schema.Date })
type Order = typeof Order.Type
type Needs<L> = L extends Layer.Layer<never, unknown, infer R> ? R : never
type WithInbox = Storage.Storage | PostgresStorage.PostgresStorage

declare const url: string
declare const maybe: boolean
declare const onEnvelope: (message: Envelope.Envelope<Order>) => Effect.Effect<void, Declined, Mailer>

const shared = { subscriber: "billing", payload: Order }
const bull = { ...shared, connection: { url }, queue: "orders" }
const nats = { ...shared, connection: { servers: url }, stream: "ORDERS", consumer: "billing" }
const amqp = { ...shared, connection: url, queue: "orders" }

// The Schema types the handler's message, and the options' functions.
const worker = BullMq.layerConsumer(
  (message) => {
    expectTypeOf(message.payload).toEqualTypeOf<Order>()
    expectTypeOf(message.raw).toEqualTypeOf<Job<unknown>>()
    return Effect.void
  },
  { connection: { url }, queue: "orders", subscriber: "billing", payload: Order, key: ({ payload }) => payload.ref }
)
Nats.layerConsumer(({ raw }) => Effect.sync(() => void expectTypeOf(raw).toEqualTypeOf<JsMsg>()), nats)
Amqp.layerConsumer(({ id }) => Effect.sync(() => void expectTypeOf(id).toEqualTypeOf<string | undefined>()), amqp)

// With Storage it is ready to run, and a handler's errors are not the Layer's.
expectTypeOf(Layer.provide(worker, Layer.orDie(RedisStorage.layer({ url })))).toEqualTypeOf<
  Layer.Layer<never, BullMq.BrokerError>
>()

// A handler written for envelopes fits, and its services show.
const plain = BullMq.layerConsumer(onEnvelope, { ...bull, failure: Declined })
expectTypeOf<Needs<typeof plain>>().toEqualTypeOf<Mailer | Storage.Storage>()

// The inbox demands the Postgres Layer, also where it is only possible.
const inboxes = [
  BullMq.layerConsumer(() => Effect.void, { ...bull, inbox: true }),
  Nats.layerConsumer(() => Effect.void, { ...nats, inbox: true }),
  Amqp.layerConsumer(() => Effect.void, { ...amqp, inbox: maybe })
] as const
expectTypeOf<Needs<(typeof inboxes)[0]>>().toEqualTypeOf<WithInbox>()
expectTypeOf<Needs<(typeof inboxes)[1]>>().toEqualTypeOf<WithInbox>()
expectTypeOf<Needs<(typeof inboxes)[2]>>().toEqualTypeOf<WithInbox>()
// @ts-expect-error Redis cannot hold an inbox.
void Effect.runPromise(Layer.launch(Layer.provide(inboxes[0], RedisStorage.layer({ url }))))

// @ts-expect-error An AMQP message may have no id, so it is not an envelope.
Amqp.layerConsumer(onEnvelope, amqp)
// @ts-expect-error The handler does not fit the Schema.
Nats.layerConsumer(onEnvelope, { ...nats, payload: Schema.String })
// @ts-expect-error A subscriber is required.
BullMq.layerConsumer(onEnvelope, { connection: { url }, queue: "orders", payload: Order })
// @ts-expect-error A job's data is JSON.
BullMq.layerConsumer(onEnvelope, { ...bull, format: "bytes" })
// @ts-expect-error A bare number would mean milliseconds.
Nats.layerConsumer(onEnvelope, { ...nats, minBackoff: 5 })

expectTypeOf(Amqp.layerPublisher({ connection: url })).toEqualTypeOf<Layer.Layer<Outbox.Publisher>>()

declare const consumer: BullMq.Consumer<BullMq.Message<number>, never, false>
consumer.keyOf({ id: "o-1", source: "bull/orders" })
consumer.keyOf({ id: "o-1", source: undefined })
// @ts-expect-error The source is part of the key.
consumer.keyOf({ id: "o-1" })

// A transport of your own types `raw`. Its services show, but not its Scope.
declare const own: Consumer.Transport<{ receipt: string }, Mailer | Scope.Scope>
const fromOwn = Consumer.layer(own, ({ id, raw }) => Effect.log(id.length, raw.receipt), { ...shared, inbox: true })
expectTypeOf<Needs<typeof fromOwn>>().toEqualTypeOf<Mailer | WithInbox>()
Consumer.layer(own, onEnvelope, shared)
// @ts-expect-error Without `deadLetter`, a message that keeps failing would have nowhere to go.
export const partial: Consumer.Delivery = { id: "m", body: "1", raw: null, ack: () => Effect.void }
