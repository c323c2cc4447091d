import type * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type { Held, Processed, Unreadable } from "./Backend.js"
import type { ClaimLost, StorageError } from "./Errors.js"
import type { Limits } from "./limits.js"

/**
 * A claim that this process holds, and so the right to run a handler. It is renewed until it is settled, and the first
 * `confirm` or `release` that runs settles it.
 */
export interface Lease {
  readonly _tag: "Lease"
  /** Marks the key processed. `outcome` gives the text to store. A final error also undoes a transaction's writes. */
  readonly confirm: (outcome: () => string, isFinalError: boolean) => Effect.Effect<void, ClaimLost | StorageError>
  /** Frees the key for a retry. Once the lease is settled it does nothing. */
  readonly release: Effect.Effect<void>
  /** Fails when the handler must stop: another worker has the key, `maxRun` has passed, or the Layer has closed. */
  readonly lost: Effect.Effect<never, ClaimLost>
  /** Set if the claim was made in a transaction. */
  readonly transaction?: OpenTransaction | undefined
}

/** The transaction of a lease. Confirming commits it, and releasing rolls it back. */
export interface OpenTransaction {
  /** Makes a handler's SQL join the transaction. */
  readonly provide: (context: Context.Context<never>) => Context.Context<never>
  /** Whether SQL in this context joins it. */
  readonly isIn: (context: Context.Context<never>) => boolean
  /** For each key of a batch, the record that kept it from being claimed. */
  readonly inTheWay: ReadonlyArray<Found | undefined>
  /** A batch met locks that could not be traced to particular keys. Release it, and try fewer keys. */
  readonly isAborted: boolean
}

/** The record that a claim met. */
export type Found = Held | Processed | Unreadable

/** A stored key, and the digest of its input. */
export interface Wanted {
  readonly key: string
  readonly fingerprint: string | undefined
}

/** What the guard asks Storage for. */
export interface ClaimRequest {
  /** The stored key. A keyless call has none: its lease stores nothing, and only limits how long its handler runs. */
  readonly key: string | undefined
  /** The digest of the input, if one was given. */
  readonly fingerprint: string | undefined
  /** The call's options over the Layer's, in milliseconds and bytes. */
  readonly limits: Limits
  /** The keys of an `Inbox.batch`, which never waits. Without `key`, one lease covers those of them that are free. */
  readonly batch: ReadonlyArray<Wanted> | undefined
  /** Set if the claim is to be made in a new transaction. */
  readonly transaction: TransactionRequest | undefined
  /** The running call. Pass it on as it is. */
  readonly caller: Caller
}

/** Which store opens a claim's transaction, and how. */
export interface TransactionRequest {
  /** That store's `claim`. It need not be the Storage in context, as when the guard is on Redis beside an inbox. */
  readonly claim: ClaimFunction
  /** Whether the handler's writes may have to be undone while the claim stays, for a final error. */
  readonly isUndoable: boolean
}

/** Gives a lease on the key, or the record in its way. */
export type ClaimFunction = (request: ClaimRequest) => Effect.Effect<Lease | Found, StorageError>

/** What Storage needs from the call that it serves. */
export interface Caller {
  /** A claim runs uninterruptibly, so that no lease is dropped. This makes its waits as interruptible as the call. */
  readonly restore: Restore
  /** The call whose handler made this one. A closing Layer serves only handlers that are finishing. */
  readonly outer: { readonly isRunning: boolean } | undefined
  /** The metrics of the call's tier and name. */
  readonly metrics: Metrics
  /** Starts the handler's `grace`, unless it has begun, and gives the milliseconds that are left of it. */
  startGrace(): number
}

/** What `Effect.uninterruptibleMask` hands out. */
export type Restore = <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>

/** Each adds to one metric. They are plain functions, because an Effect for each would slow every call. */
export type Metrics = Readonly<Record<CallMetric | StorageMetric, (amount: number) => void>>
type CallMetric = "runs" | "replays" | "inFlight" | "keyless" | "releases" | "lostClaims"
type StorageMetric = "pendingConfirms" | "storageErrors" | "storageLatency"

/** A key whose holder cannot be seen, such as an open transaction. */
export const heldUnseen: Held = { _tag: "Held", fingerprint: undefined, age: 0, expiresIn: Infinity }

/** Whether the record was made for another input. */
export const isReuse = (fingerprint: string | undefined, record: Held | Processed): boolean =>
  fingerprint !== undefined && record.fingerprint !== undefined && fingerprint !== record.fingerprint
