import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { type Encoded, type Outcome, Publisher, Unavailable, Unsendable } from "../../outbox/Publisher.js"
import { textOf } from "./BrokerError.js"

/** Says that a body is an envelope: a BullMQ job's name, an AMQP message's `type`, a NATS header's value. */
export const envelopeMark = "effect-idempotency/envelope"

/** A broker's part of a Publisher. It connects on first use, so that an application starts while its broker is down. */
export interface Sender {
  readonly send: (messages: ReadonlyArray<Encoded>) => Promise<ReadonlyArray<Outcome>>
  readonly close: () => Promise<unknown>
}

export const unavailable = (error: unknown): Unavailable => new Unavailable({ message: textOf(error) })

export const unsendable = (message: string): Unsendable => new Unsendable({ message })

/** An id for a broker that drops repeats: `<id>@<source>`, escaped, since two sources may use one id. */
export const brokerId = ({ id, source = "" }: Encoded): string =>
  `${encodeURIComponent(id)}@${encodeURIComponent(source)}`

/** The message's id in a `brokerId`. */
export const idWithin = (text: string): string | undefined => {
  try {
    return text.includes("@") ? decodeURIComponent(text.slice(0, text.indexOf("@"))) : undefined
  } catch {
    return undefined
  }
}

export const makePublisher = (open: () => Sender): Layer.Layer<Publisher> =>
  Layer.scoped(
    Publisher,
    Effect.map(
      Effect.acquireRelease(Effect.sync(open), (sender) => Effect.promise(() => sender.close())),
      (sender) => ({
        publish: (messages) => Effect.tryPromise({ try: () => sender.send(messages), catch: unavailable })
      })
    )
  )
