import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberId from "effect/FiberId"
import * as Layer from "effect/Layer"
import { type Encoded, type Outcome, Publisher, type Service, Unavailable, Unsendable } from "../../outbox/Publisher.js"
import { textOf } from "./BrokerError.js"

/** Says that a body is an envelope: a BullMQ job's name, an AMQP message's `type`, a NATS header's value. */
export const envelopeMark = "effect-idempotency/envelope"

/** A broker's part of a Publisher. It connects on first use, so that an application starts while its broker is down. */
export interface Sender {
  /** `givenUp` aborts when the caller stops waiting. */
  readonly send: (messages: ReadonlyArray<Encoded>, givenUp: AbortSignal) => Promise<ReadonlyArray<Outcome>>
  /** Resolves once the client holds nothing of the sends that failed or were given up, and rejects in an outage. */
  readonly probe: () => Promise<unknown>
  readonly close: () => Promise<unknown>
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
const publishWith = (sender: Sender): Service["publish"] => {
  let isInDoubt = false
  let probing: Deferred.Deferred<void, Unavailable> | undefined

  const startProbe = (): Deferred.Deferred<void, Unavailable> => {
    const answer = Deferred.unsafeMake<void, Unavailable>(FiberId.none)
    const end = (failure: Unavailable | undefined): void => {
      probing = undefined
      isInDoubt = failure !== undefined
      Deferred.unsafeDone(answer, failure === undefined ? Effect.void : Effect.fail(failure))
    }
    sender.probe().then(
      () => end(undefined),
      (error: unknown) => end(unavailable(error))
    )
    return answer
  }
  const answering = Effect.suspend(() => (isInDoubt ? Deferred.await((probing ??= startProbe())) : Effect.void))

  return (messages) => {
    const send = Effect.tryPromise({ try: (givenUp) => sender.send(messages, givenUp), catch: unavailable })
    const watched = Effect.onExit(send, (exit) =>
      Effect.sync(() => {
        isInDoubt ||= exit._tag === "Failure" || exit.value.some((outcome) => outcome instanceof Unavailable)
      })
    )
    return Effect.zipRight(answering, watched)
  }
}

export const makePublisher = (open: () => Sender): Layer.Layer<Publisher> =>
  Layer.scoped(
    Publisher,
    Effect.map(
      Effect.acquireRelease(Effect.sync(open), (sender) => Effect.promise(() => sender.close())),
      (sender) => ({ publish: publishWith(sender) })
    )
  )
