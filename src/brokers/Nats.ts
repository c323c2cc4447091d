import type { JsMsg } from "@nats-io/jetstream"
import type * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import { checkText } from "../core/text.js"
import type { AnySchema } from "../guard/Options.js"
import type { Publisher } from "../outbox/Publisher.js"
import { type ConnectionOptions, isSubject } from "./nats/connection.js"
import { makeTransport, type Source } from "./nats/transport.js"
import { openSender } from "./nats/sender.js"
import { layer } from "./Consumer.js"
import { makePublisher } from "./shared/publisher.js"
import type { Consumer, HandlingOptions, Received } from "./consumer/options.js"

export { BrokerError, type Consumer } from "./Consumer.js"

/** What a handler gets. A plain message's `id` is its `Nats-Msg-Id`, or else `<stream sequence>@<timestamp>`. */
export type Message<Payload> = Received<Payload, JsMsg>

/** The options of `layerPublisher`. */
export interface PublisherOptions extends ConnectionOptions {}

/** The options of `layerConsumer`. */
export interface ConsumerOptions<A, I = A, R = never, F extends AnySchema = never, Inbox extends boolean = false>
  extends HandlingOptions<Message<A>, A, I, R, F, Inbox>, Source {}

const checkConnection = ({ connection }: ConnectionOptions): void => {
  if (typeof connection === "object" && connection !== null) return
  throw new TypeError("connection must be NATS connection options, such as { servers }, or an open connection")
}

/**
 * Consumes from JetStream, with a handler that takes effect once for each message. A message waits for its next try
 * in this process, so only a worker that dies or closes uses up one of the consumer's `max_deliver`.
 *
 * @example
 * Nats.layerConsumer(({ payload }) => bill(payload), {
 *   connection: { servers }, stream: "ORDERS", consumer: "billing", subscriber: "billing", payload: Order
 * })
 */
export const layerConsumer = <A, I, RS, E, R, F extends AnySchema = never, Inbox extends boolean = false>(
  handler: (message: Message<NoInfer<A>>) => Effect.Effect<void, E, R>,
  options: ConsumerOptions<A, I, RS, F, Inbox>
): Consumer<Message<A>, R | RS, Inbox> => {
  checkConnection(options)
  if (options.deadLetters !== undefined && !isSubject(checkText("deadLetters", options.deadLetters))) {
    throw new TypeError("deadLetters must be a subject without spaces or wildcards")
  }
  checkText("stream", options.stream)
  checkText("consumer", options.consumer)
  return layer<JsMsg, never, string, A, I, RS, E, R, F, Inbox>(makeTransport(options), handler, options)
}

/**
 * The outbox's `Publisher`: sends each message to the subject that its topic names, and waits for a stream's ack.
 * A subject that no stream takes is `Unsendable`.
 *
 * @example
 * Outbox.layerRelay().pipe(Layer.provide(Nats.layerPublisher({ connection: { servers } })))
 */
export const layerPublisher = (options: PublisherOptions): Layer.Layer<Publisher> => {
  checkConnection(options)
  return makePublisher(openSender(options))
}
