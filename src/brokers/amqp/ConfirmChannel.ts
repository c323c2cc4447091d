import type { Message, Options } from "amqplib"
import * as Effect from "effect/Effect"
import { createHash } from "node:crypto"
import type { Encoded, Outcome } from "../../outbox/Publisher.js"
import { inTime } from "../shared/patience.js"
import { envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"
import type { Open } from "../shared/reopening.js"
import { type Dial, fitsShortString } from "./connection.js"

/** A message and where it goes. */
export interface Outgoing {
  readonly exchange: string
  readonly routingKey: string
  readonly content: Buffer
  readonly properties: Options.Publish
}

/** Publishes with confirms, on a connection of its own: RabbitMQ stops reading from a publisher when it is short of room. */
export interface ConfirmChannel {
  /** One outcome for each message. */
  readonly send: (messages: ReadonlyArray<Outgoing>) => Effect.Effect<Array<Outcome>, unknown>
  readonly declareQueue: (name: string, queueArguments: object) => Effect.Effect<unknown, unknown>
  /** Fails while RabbitMQ blocks publishers. */
  readonly probe: Effect.Effect<void, string>
}

// A return has no delivery tag, so it counts against every unconfirmed message with its route and content.
const digestOf = ({ content, exchange, routingKey }: Omit<Outgoing, "properties">): string =>
  createHash("sha256")
    .update(JSON.stringify([exchange, routingKey]))
    .update(content)
    .digest("base64")

export const openConfirmChannel = (dial: Dial): Open<ConfirmChannel> => {
  // RabbitMQ tells its size limit only by closing the channel, which fails every other message on it too.
  let limit = { bytes: Infinity, until: 0 }
  const refusal = ({ content, routingKey }: Outgoing): Outcome | undefined => {
    if (!fitsShortString(routingKey)) return unsendable("The routing key is over 255 bytes")
    if (content.length <= limit.bytes || Date.now() > limit.until) return undefined
    return unsendable(`The message is ${content.length} bytes, and RabbitMQ takes ${limit.bytes}`)
  }

  return Effect.fnUntraced(function* (lost) {
    let lastError: unknown
    // Why RabbitMQ has stopped reading, during a memory or disk alarm.
    let blocked: string | undefined
    // For each send under way, the digests of the messages that came back since it began.
    const returns = new Set<Set<string>>()
    const onError = (error: unknown): void => {
      lastError = error
      const bytes = /message size \d+ is larger than .*?(\d+)/.exec(String(error))?.[1]
      if (bytes !== undefined) limit = { bytes: Number(bytes), until: Date.now() + 600_000 }
    }
    const { destroy, model } = yield* dial(onError)
    model.on("blocked", (reason: string) => (blocked = `RabbitMQ blocks publishers: ${reason}`))
    model.on("unblocked", () => (blocked = undefined))
    const channel = yield* inTime(Effect.tryPromise(() => model.createConfirmChannel()))
    channel.on("error", onError).on("close", lost)
    channel.on("return", ({ content, fields }: Message) => {
      const digest = digestOf({ ...fields, content })
      for (const returned of returns) returned.add(digest)
    })

    const publish = (message: Outgoing, returned: ReadonlySet<string>): Promise<Outcome> =>
      new Promise((resolve) => {
        const { content, exchange, properties, routingKey } = message
        const settle = (error: unknown): void => {
          if (error != null) return resolve(refusal(message) ?? unavailable(lastError ?? error))
          if (returned.size === 0 || !returned.has(digestOf(message))) return resolve("confirmed")
          resolve(
            unsendable(`No queue is bound to ${JSON.stringify(routingKey)} on exchange ${JSON.stringify(exchange)}`)
          )
        }
        try {
          channel.publish(exchange, routingKey, content, { ...properties, mandatory: true }, settle)
        } catch (error) {
          settle(error)
        }
      })

    const publishAll: ConfirmChannel["send"] = (messages) =>
      Effect.promise((givenUp) => {
        // Only the end of the connection frees what it holds. But a blocked one takes no more anyway, and each new one
        // would linger on a server that is short of room and does not read its close.
        givenUp.addEventListener("abort", () => blocked === undefined && (lost(), destroy()))
        const returned = new Set<string>()
        returns.add(returned)
        const outcomes = messages.map((message) => refusal(message) ?? publish(message, returned))
        return Promise.all(outcomes).finally(() => returns.delete(returned))
      })

    const probe = Effect.suspend(() => (blocked === undefined ? Effect.void : Effect.fail(blocked)))
    return {
      send: (messages) => Effect.zipRight(probe, publishAll(messages)),
      declareQueue: (name, args) =>
        Effect.tryPromise(() => channel.assertQueue(name, { durable: true, arguments: args })),
      probe
    }
  })
}

// The envelope has them all, so one that AMQP has no room for is left out.
const ifShort = (name: string, text: string | undefined): object | undefined =>
  text !== undefined && fitsShortString(text) ? { [name]: text } : undefined

const toOutgoing = (exchange: string, { body, correlationId, id, source, topic, traceparent }: Encoded): Outgoing => ({
  exchange,
  routingKey: topic,
  content: Buffer.from(body),
  properties: {
    persistent: true,
    contentType: "application/json",
    type: envelopeMark,
    headers: { traceparent },
    ...ifShort("messageId", id),
    ...ifShort("appId", source),
    ...ifShort("correlationId", correlationId)
  }
})

/** The Publisher's use of a ConfirmChannel. */
export const openSender = (dial: Dial, exchange: string): Open<Sender> => {
  const open = openConfirmChannel(dial)
  const route = (messages: ReadonlyArray<Encoded>): Array<Outgoing> =>
    messages.map((each) => toOutgoing(exchange, each))
  return (lost) => Effect.map(open(lost), ({ probe, send }) => ({ probe, send: (messages) => send(route(messages)) }))
}
