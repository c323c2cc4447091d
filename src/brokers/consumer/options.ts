import type * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import type * as Schema from "effect/Schema"
import type { Metadata } from "../../Envelope.js"
import type { StorageError } from "../../core/Errors.js"
import type { DurationInput } from "../../core/options.js"
import type { AnySchema, Key, Policy } from "../../guard/Options.js"
import type { Entry, Storage } from "../../Storage.js"
import type { PostgresStorage } from "../../sql/Transactions.js"
import type { BrokerError } from "../shared/BrokerError.js"

/** What a handler gets, whether an envelope or a plain message arrived. */
export interface Received<Payload, Raw, Id extends string | undefined = string> extends Metadata {
  /** The envelope's id, or a plain message's id on its broker. */
  readonly id: Id
  /** The payload, decoded. */
  readonly payload: Payload
  /** The client's own message, to read. The consumer acks it. */
  readonly raw: Raw
}

/** What every broker's consumer takes. */
export interface HandlingOptions<M, A, I, R, F extends AnySchema, Inbox extends boolean> extends Omit<
  Policy<never, F, never>,
  "success" | "transaction"
> {
  /** Who consumes the message, so that two consumers of one message each run. It is part of the stored key. */
  readonly subscriber: string
  /** The payload's Schema. A message that does not fit is dead-lettered. */
  readonly payload: Schema.Schema<A, I, R>
  /** Runs the handler in a Postgres transaction with its marker, so that its writes happen exactly once. Default false. */
  readonly inbox?: Inbox | undefined
  /**
   * How to read a message that no `layerPublisher` sent: as a JSON payload, as an envelope in JSON, or as bytes for the
   * Schema. What a `layerPublisher` sent is marked, and always read as an envelope. Default `"json"`.
   */
  readonly format?: "json" | "envelope" | "bytes" | undefined
  /** The message's key, such as a field of its payload. Default: its `id`. `undefined` or `null` runs unguarded. */
  readonly key?: ((message: M) => Key) | undefined
  /** Whose keys these are. Default: the message's `source`. `null` ignores it. */
  readonly source?: ((message: M) => Key) | null | undefined
  /** The input, such as the payload. The same key with another input is dead-lettered. Default: none. */
  readonly fingerprint?: ((message: M) => unknown) | null | undefined
  /** How many handlers run at once. A message that waits for its next try takes no place. Default 8. */
  readonly concurrency?: number | undefined
  /** How many failed runs dead-letter a message. A duplicate in flight and a storage outage use none. Default 15. */
  readonly attempts?: number | undefined
  /** The pause after a first failure. It doubles with each further one. Default 1 second. */
  readonly minBackoff?: DurationInput | undefined
  /** The longest pause between failures. Default 1 minute. */
  readonly maxBackoff?: DurationInput | undefined
  /** How long a duplicate in flight keeps its place among `concurrency` before it steps aside. Default zero. */
  readonly wait?: DurationInput | undefined
  /** How long running handlers may take to finish when the Layer closes. Default 10 seconds. */
  readonly grace?: DurationInput | undefined
}

/** A Layer that consumes for as long as it is open, and the way from a message to its record. */
export interface Consumer<M, R, Inbox extends boolean> extends Layer.Layer<
  never,
  BrokerError,
  R | Storage | (true extends Inbox ? PostgresStorage : never)
> {
  /**
   * The stored key, for `Storage.inspect` and `Storage.forget`. `source` is an envelope's own (`undefined` if it has
   * none), or for a plain message `bull/<queue>`, `nats/<stream>`, `amqp/<queue>` or your transport's name.
   * With a `key` or `source` function, give it the whole message. From an id alone, use `inspect`.
   */
  readonly keyOf: (message: M | { readonly id: string; readonly source: string | undefined }) => string | undefined
  /**
   * Why was this message skipped? Finds the records of an id, whatever its source. It reads through all of the
   * subscriber's keys, so it is for operators: a program uses `keyOf`.
   */
  readonly inspect: (id: string) => Effect.Effect<Array<Entry>, StorageError, Storage>
}

/** `HandlingOptions` without its type parameters. */
export type AnyOptions = HandlingOptions<unknown, unknown, unknown, unknown, AnySchema, boolean>
