import type { ConsumeMessage } from "amqplib"
import type * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import { checkText } from "../core/text.js"
import type { AnySchema } from "../guard/Options.js"
import type { Publisher } from "../outbox/Publisher.js"
import { type ConnectionOptions, dialer, fitsShortString } from "./amqp/connection.js"
import type { DeadLetters } from "./amqp/copies.js"
import { makeTransport } from "./amqp/transport.js"
import { openSender } from "./amqp/ConfirmChannel.js"
import { layer } from "./Consumer.js"
import { makePublisher } from "./shared/publisher.js"
import type { Consumer, HandlingOptions, Received } from "./consumer/options.js"

export { BrokerError, type Consumer } from "./Consumer.js"

/** What a handler gets. A plain message's `id` is its `message-id`: without one it runs unguarded. */
export type Message<Payload> = Received<Payload, ConsumeMessage, string | undefined>

/** The options of `layerConsumer`. */
export interface ConsumerOptions<A, I = A, R = never, F extends AnySchema = never, Inbox extends boolean = false>
  extends HandlingOptions<Message<A>, A, I, R, F, Inbox>, ConnectionOptions {
  /** An existing queue, classic or quorum. */
  readonly queue: string
  /**
   * Where dead letters go. AMQP does not tell a consumer the queue's own dead-letter exchange, so name it here to use it.
   * Default: the queue `<queue>.dead-letters`, which is declared when first needed.
   */
  readonly deadLetters?: DeadLetters | undefined
}

/** The options of `layerPublisher`. */
export interface PublisherOptions extends ConnectionOptions {
  /** An existing exchange. Default: the default exchange, on which a topic is a queue's name. */
  readonly exchange?: string | undefined
}

const checkShort = (option: string, name: string): string => {
  if (typeof name === "string" && fitsShortString(name)) return name
  throw new TypeError(`${option} must be a string of at most 255 bytes`)
}

/**
 * Consumes from RabbitMQ, with a handler that takes effect once for each message. It never rejects a message, so a
 * queue without a dead-letter exchange loses none. Its user must be allowed to publish to the default exchange.
 *
 * @example
 * Amqp.layerConsumer(({ payload }) => bill(payload), { connection: url, queue: "orders", subscriber: "billing", payload: Order })
 */
export const layerConsumer = <A, I, RS, E, R, F extends AnySchema = never, Inbox extends boolean = false>(
  handler: (message: Message<NoInfer<A>>) => Effect.Effect<void, E, R>,
  options: ConsumerOptions<A, I, RS, F, Inbox>
): Consumer<Message<A>, R | RS, Inbox> => {
  const { deadLetters } = options
  const from = checkShort("queue", checkText("queue", options.queue))
  if (deadLetters === undefined) checkShort('queue, with ".dead-letters" added,', `${from}.dead-letters`)
  else checkShort("deadLetters.exchange", deadLetters.exchange)
  const transport = makeTransport(dialer(options), from, deadLetters)
  return layer<ConsumeMessage, never, string | undefined, A, I, RS, E, R, F, Inbox>(transport, handler, options)
}

/**
 * The outbox's `Publisher`: sends each message, persistent, with its topic as the routing key, and waits for RabbitMQ's
 * confirm. A message that reaches no queue is `Unsendable`.
 *
 * @example
 * Outbox.layerRelay().pipe(Layer.provide(Amqp.layerPublisher({ connection: url, exchange: "events" })))
 */
export const layerPublisher = (options: PublisherOptions): Layer.Layer<Publisher> =>
  makePublisher(openSender(dialer(options), checkShort("exchange", options.exchange ?? "")))
