import type * as Effect from "effect/Effect"
import type * as Option from "effect/Option"
import type * as Stream from "effect/Stream"
import type { State, StoredRecord } from "./Backend.js"
import type { InFlight, StorageError } from "./Errors.js"
import { type Outcome, parseOutcome } from "./outcome.js"

/** What storage knows about a key. */
export interface Entry {
  /** The stored key. */
  readonly key: string
  /** In flight, processed, or in a format that this version cannot read. */
  readonly state: State
  /** When it entered that state, on the store's clock. */
  readonly since: Date | undefined
  /** When the claim or the retention lapses; none for a key that is kept for ever. */
  readonly expiresAt: Date | undefined
  /** The process that holds a key in flight. */
  readonly holder: string | undefined
  /** The digest of the input, if one was given. */
  readonly fingerprint: string | undefined
  /** What a processed key replays. */
  readonly outcome: Outcome | undefined
}

export const toEntry = ({ expiresAt, fingerprint, holder, key, outcome, since, state }: StoredRecord): Entry => ({
  key,
  state,
  since: since === undefined ? undefined : new Date(since),
  expiresAt: expiresAt === undefined ? undefined : new Date(expiresAt),
  holder,
  fingerprint,
  outcome: outcome === undefined ? undefined : parseOutcome(outcome)
})

/** Which records to list. */
export interface Filter {
  /** The start of the stored key. Default `idempotency:`, which is all of them. */
  readonly prefix?: string | undefined
  /** Default: every state. */
  readonly state?: State | undefined
}

/** How far `forget` may go. */
export interface ForgetOptions {
  /** Deletes a live claim too. Its worker may then still be running. Default false. */
  readonly force?: boolean | undefined
}

/** The part of Storage that operators use. */
export interface Records {
  /** What `Storage.inspect` calls. */
  readonly inspect: (key: string) => Effect.Effect<Option.Option<Entry>, StorageError>
  /** What `Storage.list` calls. */
  readonly list: (filter?: Filter) => Stream.Stream<Entry, StorageError>
  /** What `Storage.forget` calls. */
  readonly forget: (key: string, options?: ForgetOptions) => Effect.Effect<boolean, InFlight | StorageError>
}
