import type { ConsumeMessage, Options } from "amqplib"
import * as Effect from "effect/Effect"
import { Unsendable } from "../../outbox/Publisher.js"
import type { Progress, QueueCall } from "../consumer/Transport.js"
import type { ConfirmChannel, Outgoing } from "./ConfirmChannel.js"

/** Where dead letters are published. */
export interface DeadLetters {
  /** An exchange that routes them to a queue, such as the queue's own dead-letter exchange. */
  readonly exchange: string
  /** Default: the message's own. */
  readonly routingKey?: string | undefined
}

/** What a message remembers of its earlier copies. */
export interface History extends Progress {
  /** How often it was delivered and then neither acked nor put back. A classic queue tells only whether it was. */
  readonly lost: number
}

const count = (value: unknown): number => (Number.isSafeInteger(value) ? Math.max(0, value as number) : 0)

/** How often this very copy came back to its queue. None on a classic queue, which does not count. */
export const returnsOf = ({ properties: { headers } }: ConsumeMessage): number => count(headers?.["x-delivery-count"])

/** Reads a message's history, and gives a copy the route that its original came by. */
export const recall = (message: ConsumeMessage): History => {
  const { fields } = message
  const { headers = {} } = message.properties
  const { "x-idempotency-exchange": exchange, "x-idempotency-routing-key": routingKey } = headers
  if (typeof exchange === "string" && typeof routingKey === "string") Object.assign(fields, { exchange, routingKey })
  // A copy's time in the queue counts toward its wait. A clock that is behind cannot make the wait longer.
  const untilDue = count(headers["x-idempotency-due"] ?? Number.MAX_SAFE_INTEGER) - Date.now()
  return {
    failures: count(headers["x-idempotency-failures"]),
    wait: Math.min(count(headers["x-idempotency-wait"]), count(untilDue)),
    lost: count(headers["x-idempotency-lost"]) + (returnsOf(message) || Number(fields.redelivered))
  }
}

// CC and BCC would route the copy to other queues again, and RabbitMQ refuses another user's `userId`.
const isStale = (header: string): boolean => /^(x-idempotency-|x-delivery-count$|B?CC$)/.test(header)

const copyOf = ({ fields, properties }: ConsumeMessage, added: object): Options.Publish => {
  const { clusterId: _clusterId, userId: _userId, ...kept } = properties
  const headers = {
    ...Object.fromEntries(Object.entries(properties.headers ?? {}).filter(([name]) => !isStale(name))),
    "x-idempotency-exchange": fields.exchange,
    "x-idempotency-routing-key": fields.routingKey,
    ...added
  }
  return { ...kept, headers }
}

/** Where the copies that take a message's place go. The message is acked only once its copy is confirmed. */
export interface Copies {
  readonly getChannel: Effect.Effect<ConfirmChannel, unknown>
  readonly queue: string
  readonly deadLetters: DeadLetters | undefined
}

const send = Effect.fnUntraced(function* ({ getChannel }: Copies, message: Outgoing) {
  const [outcome] = yield* (yield* getChannel).send([message])
  if (outcome !== "confirmed") yield* Effect.fail(outcome)
})

/** To the back of its queue. A requeue would count toward the delivery limit, and could not carry the history. */
export const copyToQueue = (copies: Copies, message: ConsumeMessage, { failures, lost, wait }: History): QueueCall => {
  const properties = copyOf(message, {
    "x-idempotency-failures": failures,
    "x-idempotency-wait": Math.ceil(wait),
    "x-idempotency-due": Date.now() + Math.ceil(wait),
    "x-idempotency-lost": lost
  })
  return send(copies, { exchange: "", routingKey: copies.queue, content: message.content, properties })
}

// Looking at a dead letter and requeueing it must not count toward a delivery limit that would drop it, and a policy
// that limits the length must not drop the oldest.
const queueArguments = { "x-queue-type": "quorum", "x-delivery-limit": 2 ** 31 - 1, "x-overflow": "reject-publish" }

/** A reject could not carry the reason, and on a queue without a dead-letter exchange it would discard the message. */
export const copyToDeadLetters = (copies: Copies, message: ConsumeMessage, reason: string): QueueCall => {
  const { deadLetters, getChannel, queue } = copies
  const own = { exchange: "", routingKey: `${queue}.dead-letters` }
  const { exchange, routingKey = message.fields.routingKey } = deadLetters ?? own
  const { expiration: _expiration, ...kept } = copyOf(message, { "x-idempotency-error": reason })
  const properties = { ...kept, persistent: true }
  const store = send(copies, { exchange, routingKey, content: message.content, properties })
  const declare = Effect.flatMap(getChannel, ({ declareQueue }) => declareQueue(routingKey, queueArguments))
  const isQueueMissing = (error: unknown): boolean => deadLetters === undefined && error instanceof Unsendable
  return Effect.catchIf(store, isQueueMissing, () => Effect.zipRight(declare, store))
}
