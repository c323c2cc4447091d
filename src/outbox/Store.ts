import type * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Encoded, Unavailable, Unsendable } from "./Publisher.js"

/** What one relay needs from the place where its source's messages wait. */
export interface Store {
  /** Names the outbox in logs. */
  readonly name: string
  /**
   * Takes messages that are due, until `claimTtl` has passed. A batch has an ordering key's first messages, and no two
   * live batches share a key. One relay makes one claim at a time. With `hasMore`, it claims again without sleeping.
   */
  readonly claim: Effect.Effect<{ readonly batch: Batch | undefined; readonly hasMore: boolean }, unknown>
  /** Extends those of these batches that have not lapsed, and shows that the source has a relay. */
  readonly renew: (tokens: ReadonlyArray<string>) => Effect.Effect<unknown, unknown>
  /** Reports enqueues until the Scope closes. To hear of other processes' too, run the result before a long sleep. */
  readonly watch: (onEnqueue: () => void) => Effect.Effect<Effect.Effect<void, unknown>, never, Scope.Scope>
  readonly backlog: Effect.Effect<Backlog, unknown>
  /** The other sources that have no relay, and a message older than this many milliseconds. */
  readonly strandedSources: (age: number) => Effect.Effect<ReadonlyArray<string | null>, unknown>
}

/** Messages that a relay has claimed. */
export interface Batch {
  readonly token: string
  /** How full it is, by messages or by bytes, from above 0 to 1. */
  readonly fullness: number
  /** Its messages, in order. */
  readonly read: Effect.Effect<ReadonlyArray<Row>, unknown>
  /**
   * Deletes what was confirmed, records the failures unless the claim has lapsed, and ends the claim. It is safe to
   * repeat. Gives whether more messages are known to be due.
   */
  readonly settle: (results: Results) => Effect.Effect<boolean, unknown>
}

/** A claimed message. */
export interface Row {
  readonly seq: string
  /** Stands for its ordering key. */
  readonly keyHash: string | undefined
  /** Its failed attempts so far. `refusals` counts those that were `Unsendable`. */
  readonly failures: number
  readonly refusals: number
  readonly message: Encoded
}

/** An attempt that the broker did not confirm. */
export interface Failure {
  readonly row: Row
  readonly error: Unsendable | Unavailable
  /** Milliseconds until the next attempt, or `null` to park the message. */
  readonly retryIn: number | null
}

/** What has become of a batch so far. Rows in neither list were not tried. */
export interface Results {
  readonly confirmed: Array<Row>
  readonly failed: Array<Failure>
}

/** What the Layer's source has in the outbox. */
export interface Backlog {
  /** Messages that are neither confirmed nor parked, those behind a parked one included. */
  readonly size: number
  /** How long the oldest of them has waited, by the database's clock. */
  readonly age: Duration.Duration
  /** Messages that wait for `redrive` or `discard`. */
  readonly parked: number
}
