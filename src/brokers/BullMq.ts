import type { ConnectionOptions, Job, QueueOptions, WorkerOptions } from "bullmq"
import type * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import { checkText } from "../core/text.js"
import type { AnySchema } from "../guard/Options.js"
import type { Publisher } from "../outbox/Publisher.js"
import { openSender } from "./bullmq/sender.js"
import { makeTransport } from "./bullmq/transport.js"
import { layer } from "./Consumer.js"
import { makePublisher } from "./shared/publisher.js"
import type { Consumer, HandlingOptions, Received } from "./consumer/options.js"

export type { JobResult } from "./bullmq/transport.js"
export { BrokerError, type Consumer } from "./Consumer.js"

/** What a handler gets. A plain job's `id` is its custom id, or else `<the id that BullMQ made>@<timestamp>`. */
export type Message<Payload> = Received<Payload, Job<unknown>>

/** The options of `layerConsumer`. */
export interface ConsumerOptions<
  A,
  I = A,
  R = never,
  F extends AnySchema = never,
  Inbox extends boolean = false
> extends HandlingOptions<Message<A>, A, I, R, F, Inbox> {
  /** BullMQ's connection: options such as `{ url }`, or a client, which is left open. */
  readonly connection: ConnectionOptions
  /** The queue's name. */
  readonly queue: string
  /** How to read a job that no `layerPublisher` added: its data is the payload, or an envelope. Default `"json"`. */
  readonly format?: "json" | "envelope" | undefined
  /** More of the Worker's options, such as `prefix`. `maxStalledCount` is 1,000 unless set. */
  readonly worker?: Omit<WorkerOptions, "connection" | "concurrency" | "autorun"> | undefined
}

const checkConnection = ({ connection }: { readonly connection: ConnectionOptions }): ConnectionOptions => {
  if (typeof connection === "object" && connection !== null) return connection
  throw new TypeError("connection must be BullMQ's connection options, such as { url }, or a client")
}

/**
 * A BullMQ worker whose handler takes effect once for each job. A failed job is retried, by its own `attempts` and
 * `backoff` if it has them, and ends in the failed set. A custom job id counts as the job's identity even after BullMQ
 * has removed the job: where ids are reused for new work, give `key`.
 *
 * @example
 * BullMq.layerConsumer(({ payload }) => bill(payload), { connection, queue: "orders", subscriber: "billing", payload: Order })
 */
export const layerConsumer = <A, I, RS, E, R, F extends AnySchema = never, Inbox extends boolean = false>(
  handler: (message: Message<NoInfer<A>>) => Effect.Effect<void, E, R>,
  options: ConsumerOptions<A, I, RS, F, Inbox>
): Consumer<Message<A>, R | RS, Inbox> => {
  const from = checkText("queue", options.queue)
  if (from.includes(":")) throw new TypeError('queue cannot hold ":"')
  if ((options.format as string) === "bytes") throw new TypeError('format cannot be "bytes": a job\'s data is JSON')
  const transport = makeTransport(from, { ...options.worker, connection: checkConnection(options) })
  return layer<Job<unknown>, never, string, A, I, RS, E, R, F, Inbox>(transport, handler, options)
}

/**
 * The outbox's `Publisher`: adds each message to the queue that its topic names, as the job `<id>@<source>@<dedupeId>`.
 * It takes a Queue's options. Unless `defaultJobOptions` says otherwise, a queue keeps its last 1,000 completed jobs.
 *
 * @example
 * Outbox.layerRelay().pipe(Layer.provide(BullMq.layerPublisher({ connection: { url } })))
 */
export const layerPublisher = (options: QueueOptions): Layer.Layer<Publisher> =>
  makePublisher(openSender({ ...options, connection: checkConnection(options) }))
