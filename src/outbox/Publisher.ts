import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import { isTagged } from "effect/Predicate"
import type { Metadata } from "../Envelope.js"
import { withoutTransaction } from "../compat/sqlContext.js"

/** A message ready for a broker. */
export interface Encoded extends Metadata {
  /** The envelope's id. A message can be enqueued under it again, so a broker must not drop repeats by it. */
  readonly id: string
  /**
   * The id for a broker that drops repeats: the same in every attempt to send one outbox row, and different for every
   * other row. It is at most 36 letters, digits and dashes. The relay always sets it.
   */
  readonly dedupeId?: string | undefined
  /** The queue, subject or routing key. */
  readonly topic: string
  /** The whole envelope as JSON text. Send it as it is: `Envelope.schema` decodes it. */
  readonly body: string
}

/** The broker works but refuses this message (too large, no route). Counts toward parking it. */
export class Unsendable extends Data.TaggedError("Unsendable")<{
  readonly message: string
  readonly cause?: unknown
}> {}

/** The broker did not confirm, through no fault of the message. It is retried for ever and never parked. */
export class Unavailable extends Data.TaggedError("Unavailable")<{
  readonly message: string
  readonly cause?: unknown
}> {}

/** What became of one message. `"confirmed"` means that the broker has taken responsibility for it. */
export type Outcome = "confirmed" | Unsendable | Unavailable

/** What the relay needs from a broker. */
export interface Service {
  /**
   * Sends a batch and waits for the broker. Gives one outcome for each message, in the same order, or fails with
   * `Unavailable` for them all.
   *
   * A batch never holds two messages with one ordering key, so its messages may be sent in any order or all at once.
   * Calls can overlap, and one that outlasts the relay's `publishTimeout` is interrupted.
   */
  readonly publish: (messages: ReadonlyArray<Encoded>) => Effect.Effect<ReadonlyArray<Outcome>, Unavailable>
}

/** Where the outbox relay sends messages. Each broker subpath has a Layer for it; `layerPublisher` makes your own. */
export class Publisher extends Context.Tag("effect-idempotency/Publisher")<Publisher, Service>() {}

/** Reads any failure or defect as an outcome. Only an explicit `Unsendable` blames the message. */
export const outcomeOfError = (error: unknown): Unsendable | Unavailable => {
  if (!(error instanceof Error)) return new Unavailable({ message: String(error), cause: error })
  // By tag, because the Publisher and the relay may come from two installed copies of this package.
  if (isTagged(error, "Unsendable") || isTagged(error, "Unavailable")) return error as Unsendable | Unavailable
  return new Unavailable({ message: error.message, cause: error })
}

const outcomeOfExit = (exit: Exit.Exit<unknown, unknown>): Outcome =>
  exit._tag === "Success" ? "confirmed" : outcomeOfError(Cause.squash(exit.cause))

/**
 * A `Publisher` from a function that sends one message and succeeds once the broker has confirmed it. Fail with
 * `Unsendable` to blame the message; any other failure or defect counts as `Unavailable`.
 *
 * @example
 * Outbox.layerPublisher((message) => Effect.tryPromise(() => producer.send(message.topic, message.body)))
 */
export const layerPublisher = <E, R>(
  send: (message: Encoded) => Effect.Effect<unknown, E, R>
): Layer.Layer<Publisher, never, R> =>
  Layer.effect(
    Publisher,
    Effect.map(Effect.context<R>(), (built) => {
      const context = withoutTransaction(built)
      const start = (message: Encoded) => Effect.fork(Effect.suspend(() => send(message)))
      // Forking by hand is cheaper than `concurrency: "unbounded"`.
      const publish: Service["publish"] = (messages) =>
        Effect.forEach(messages, start).pipe(
          Effect.flatMap(Effect.forEach((fiber) => Effect.map(fiber.await, outcomeOfExit))),
          Effect.provide(context)
        )
      return { publish }
    })
  )
