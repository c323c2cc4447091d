import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { v7 as uuidV7 } from "uuid"

/** What an envelope may say about its payload. */
export interface Metadata {
  /** Who produced the message. A message's identity is `source` plus `id`. */
  readonly source?: string | undefined
  /** Where the message goes: a queue, a subject or a routing key. */
  readonly topic?: string | undefined
  /** The outbox publishes messages that share this key in the order of their transactions. */
  readonly orderingKey?: string | undefined
  /** Shared by every message of one conversation. */
  readonly correlationId?: string | undefined
  /** The id of the message that caused this one. */
  readonly causationId?: string | undefined
  /** The producer's W3C trace context. */
  readonly traceparent?: string | undefined
}

/** A message that carries its own identity. The queue tier and the inbox take it as it is. */
export interface Envelope<Payload> extends Metadata {
  /** Minted once by the producer, and the same in every delivery. */
  readonly id: string
  /** What the message says. */
  readonly payload: Payload
}

/**
 * Wraps a payload under a fresh UUIDv7. Make the envelope once, outside any retry: a second envelope is a second
 * message.
 *
 * @example
 * const envelope = yield* Envelope.make({ orderId: "o-1" }, { source: "orders" })
 * yield* send(envelope).pipe(Effect.retry({ times: 3 }))
 */
export const make = <Payload>(payload: Payload, metadata?: Metadata): Effect.Effect<Envelope<Payload>> =>
  Effect.sync(() => ({ ...metadata, id: uuidV7(), payload }))

const text = Schema.optional(Schema.String)

/** The Schema of an envelope around `payload`. It accepts any id, so other producers need not use UUIDs. */
export const schema = <A, I, R>(payload: Schema.Schema<A, I, R>): Schema.Schema<Envelope<A>, Envelope<I>, R> =>
  Schema.Struct({
    id: Schema.NonEmptyString,
    payload,
    source: text,
    topic: text,
    orderingKey: text,
    correlationId: text,
    causationId: text,
    traceparent: text
  })
