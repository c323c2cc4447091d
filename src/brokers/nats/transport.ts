import { AckPolicy, jetstream, type JsMsg } from "@nats-io/jetstream"
import { Match } from "@nats-io/transport-node"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { Delivery, QueueCall, Transport } from "../consumer/Transport.js"
import { bestEffort } from "../shared/patience.js"
import { envelopeMark, idWithin } from "../shared/publisher.js"
import { type ConnectionOptions, link, typeHeader } from "./connection.js"
import { deadLetter } from "./deadLetters.js"

/** What to consume. */
export interface Source extends ConnectionOptions {
  /** The stream's name. */
  readonly stream: string
  /** An existing pull consumer of the stream, with explicit acks. */
  readonly consumer: string
  /**
   * A subject for dead letters, which a stream of yours must take. Default: `dead-letters.<stream>.<consumer>`, in a
   * stream `<stream>_DEAD_LETTERS` that is made when first needed.
   */
  readonly deadLetters?: string | undefined
}

// Sequences start again when a stream is made anew.
const placeOf = (message: JsMsg): string => `${message.seq}@${message.timestampNanos}`

export const makeTransport = (source: Source): Transport<JsMsg> => ({
  name: `${source.stream}/${source.consumer}`,
  // The consumer's max_ack_pending is the limit.
  maxWaiting: Infinity,
  idWithin,
  open: Effect.fnUntraced(function* ({ concurrency, deliver, warn }) {
    const nats = yield* link(source)
    const js = jetstream(nats, source.jetstream)
    const consumer = yield* Effect.tryPromise(() => js.consumers.get(source.stream, source.consumer))
    const { config, num_ack_pending } = yield* Effect.tryPromise(() => consumer.info(true))
    if (config.ack_policy !== AckPolicy.Explicit) {
      yield* Effect.fail(`its ack_policy is "${config.ack_policy}", which acks unfinished messages. Make it "explicit"`)
    }
    const origin = `nats/${source.stream}`
    const isLost = (): boolean => nats.isClosed()
    // After a worker's death, nats-server 2.9 can send a message again as a first delivery, to whoever pulls next.
    let doubtful = num_ack_pending > 0 ? 2 * concurrency : 0

    // The client writes to its socket in the next microtask, which would make a system call of every ack.
    const finished: Array<JsMsg> = []
    const sendAcks = (): void => {
      try {
        for (const message of finished.splice(0)) message.ack()
      } catch (error) {
        warn("Finished messages could not be acked, and will be skipped when they return", error)
      }
    }
    yield* Effect.addFinalizer(() => Effect.sync(sendAcks))

    const bury = (message: JsMsg, reason: string): QueueCall =>
      Effect.tryPromise(() => deadLetter(js, source.deadLetters, message, reason))

    const deliveryOf = (message: JsMsg): Delivery<JsMsg> => ({
      id: message.headers?.get("Nats-Msg-Id") || placeOf(message),
      body: message.data,
      raw: message,
      isEnvelope: message.headers?.get(typeHeader) === envelopeMark,
      metadata: {
        source: origin,
        topic: message.subject,
        traceparent: message.headers?.get("traceparent", Match.IgnoreCase) || undefined
      },
      // The delivery count is not given as `lost`: it also grows with hand-backs, and while no worker is up.
      redelivery: doubtful-- > 0 || message.redelivered ? { identity: placeOf(message) } : undefined,
      isLost,
      ack: () => {
        if (finished.push(message) === 1) process.nextTick(sendAcks)
        return Effect.void
      },
      deadLetter: (reason) => bury(message, reason),
      keepAlive: () => Effect.succeed(isLost() || nats.isDraining() || message.working()),
      handBack: () =>
        message.info.deliveryCount === config.max_deliver
          ? bury(message, "Its worker closed during the last delivery that max_deliver allows")
          : Effect.sync(() => message.nak())
    })

    // `fetch` rather than `consume`, whose buffer hides messages while their ack_wait runs out.
    const receive = (max: number): QueueCall =>
      Effect.suspend(() => {
        // The acks leave in one write with the fetch's subscription.
        sendAcks()
        const pull = consumer.fetch({
          max_messages: Math.min(max, config.max_batch || Infinity),
          expires: Math.max(1000, Math.min(10_000, (config.max_expires || Infinity) / 1e6))
        })
        const pulled = pull.then(async (messages) => {
          for await (const message of messages) deliver(deliveryOf(message))
        })
        // An interrupted pull still delivers what has arrived, so that it is handed back.
        const stop = (): Promise<unknown> => Promise.all([pull.then((messages) => messages.stop()), pulled])
        return Effect.tryPromise(() => pulled).pipe(Effect.onInterrupt(() => bestEffort(stop)))
      })

    const shortestAckWait = Math.min(config.ack_wait ?? 30e9, ...(config.backoff ?? [])) / 1e6
    return { receive, keepAliveInterval: Duration.millis(Math.min(shortestAckWait / 4, 3_600_000)) }
  })
})
