import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { type Encoded, type Outcome, Publisher, type Service, Unavailable, Unsendable } from "../../outbox/Publisher.js"
import { textOf } from "./BrokerError.js"
import { type Open, reopening } from "./reopening.js"

/** Says that a body is an envelope: a BullMQ job's name, an AMQP message's `type`, a NATS header's value. */
export const envelopeMark = "effect-idempotency/envelope"

/** A broker's part of a Publisher, for the life of one connection. */
export interface Sender {
  readonly send: (messages: ReadonlyArray<Encoded>) => Effect.Effect<ReadonlyArray<Outcome>, unknown>
  /** Succeeds once the client holds nothing of the sends that failed or were interrupted, and fails in an outage. */
  readonly probe: Effect.Effect<unknown, unknown>
}

export const unavailable = (error: unknown): Unavailable => new Unavailable({ message: textOf(error) })

export const unsendable = (message: string): Unsendable => new Unsendable({ message })

/** An id for a broker that drops repeats: `<id>@<source>@<dedupeId>`, escaped. Only a relay's message has the last part. */
export const brokerId = ({ dedupeId, id, source = "" }: Encoded): string =>
  (dedupeId === undefined ? [id, source] : [id, source, dedupeId]).map(encodeURIComponent).join("@")

/** The message's id in a `brokerId`. */
export const idWithin = (text: string): string | undefined => {
  try {
    return text.includes("@") ? decodeURIComponent(text.slice(0, text.indexOf("@"))) : undefined
  } catch {
    return undefined
  }
}

/**
 * A client buffers whatever a silent broker does not read, and cannot take it back. So after a send that failed or was
 * given up, the next ones wait here, where an interruption frees them, until one probe is answered.
 */
const publishWith = Effect.fnUntraced(function* (open: Open<Sender>) {
  let isInDoubt = false
  const sender = yield* reopening(open)
  const probe = Effect.flatMap(sender, (current) => current.probe)
  // Like a connection that is being opened, a probe is shared, and outlives those that wait for it.
  const answered = yield* reopening((done) => Effect.map(probe, () => ((isInDoubt = false), done())))
  const answering = Effect.suspend(() => (isInDoubt ? answered : Effect.void))

  const publish: Service["publish"] = (messages) => {
    const sent = Effect.flatMap(sender, ({ send }) => send(messages))
    const watched = Effect.onExit(sent, (exit) =>
      Effect.sync(() => {
        isInDoubt ||= exit._tag === "Failure" || exit.value.some((outcome) => outcome instanceof Unavailable)
      })
    )
    return Effect.catchAllCause(Effect.zipRight(answering, watched), (cause) => unavailable(Cause.squash(cause)))
  }
  return { publish }
})

/** It connects on first use, so that an application starts while its broker is down. */
export const makePublisher = (open: Open<Sender>): Layer.Layer<Publisher> => Layer.scoped(Publisher, publishWith(open))
