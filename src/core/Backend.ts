import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"

/**
 * Take the key for `ttl` if it has no live record. If `owner` has claimed it already, extend that claim and keep its
 * `since`: this is how claims are renewed, and what makes a resend safe. Otherwise change nothing and reply with the
 * record.
 */
export interface Claim {
  readonly _tag: "Claim"
  readonly key: string
  /** A token of letters, digits, `-` and `_`, fresh for each run. */
  readonly owner: string
  /** Names the process, for operators. */
  readonly holder: string
  /** A digest, in the same alphabet as `owner`. */
  readonly fingerprint: string | undefined
  /** Whole milliseconds, on the store's clock. */
  readonly ttl: number
}

/**
 * Mark the key processed if `owner` has claimed it or it has no live record. If `owner` has confirmed it already,
 * accept and change nothing. Otherwise change nothing and reply `Taken`.
 */
export interface Confirm {
  readonly _tag: "Confirm"
  readonly key: string
  readonly owner: string
  readonly fingerprint: string | undefined
  /** Opaque text, possibly empty, without NUL. Give it back unchanged. */
  readonly outcome: string
  /** Whole milliseconds on the store's clock, or `Infinity`. */
  readonly retention: number
}

/** Delete the record only if it is `owner`'s claim. Accept either way. */
export interface Release {
  readonly _tag: "Release"
  readonly key: string
  readonly owner: string
}

/** One atomic step on one key. Each is safe to send twice. A record past its expiry counts as absent. */
export type Operation = Claim | Confirm | Release

/** The operation took effect, now or when it was first sent. */
export interface Accepted {
  readonly _tag: "Accepted"
}

/** A claim met another owner's live claim. */
export interface Held {
  readonly _tag: "Held"
  readonly fingerprint: string | undefined
  /** Milliseconds since that claim was made. */
  readonly age: number
  /** Milliseconds until it lapses. */
  readonly expiresIn: number
}

/** A claim met a processed key. */
export interface Processed {
  readonly _tag: "Processed"
  readonly fingerprint: string | undefined
  readonly outcome: string
}

/** A claim met a record in an unknown format, and left it alone. */
export interface Unreadable {
  readonly _tag: "Unreadable"
}

/** A confirm met a record that is not its owner's. */
export interface Taken {
  readonly _tag: "Taken"
}

/** The key is locked for now and nothing was done. Answer this rather than make a batch wait. */
export interface Locked {
  readonly _tag: "Locked"
}

/** The batch's replies have passed `maxReplyBytes`, so nothing was done for this claim. It is sent again. */
export interface Postponed {
  readonly _tag: "Postponed"
}

/** How many bytes of outcomes a batch's replies, or a page of a listing, should hold before the rest is left for later. */
export const maxReplyBytes: number = 4 << 20

/** This operation failed, and may or may not have taken effect. */
export interface Failed {
  readonly _tag: "Failed"
  readonly cause: unknown
}

/** A store's answer to one operation. */
export type Reply = Accepted | Held | Processed | Unreadable | Taken | Locked | Postponed | Failed

/** The replies that carry no data. */
export const Reply: {
  readonly accepted: Accepted
  readonly unreadable: Unreadable
  readonly taken: Taken
  readonly locked: Locked
  readonly postponed: Postponed
} = {
  accepted: { _tag: "Accepted" },
  unreadable: { _tag: "Unreadable" },
  taken: { _tag: "Taken" },
  locked: { _tag: "Locked" },
  postponed: { _tag: "Postponed" }
}

/** Whether a key is being handled or is done. `unreadable` is a record in a format that this version does not know. */
export type State = "inFlight" | "processed" | "unreadable"

/** A live record, for operators. Times are epoch milliseconds on the store's clock. */
export interface StoredRecord {
  readonly key: string
  readonly state: State
  readonly since?: number | undefined
  readonly expiresAt?: number | undefined
  /** Only while in flight. */
  readonly holder?: string | undefined
  readonly fingerprint?: string | undefined
  /** Only once processed. */
  readonly outcome?: string | undefined
}

/** Part of a listing. `cursor` is absent on the last page. */
export interface Page {
  readonly records: ReadonlyArray<StoredRecord>
  readonly cursor?: string | undefined
}

/** How operations are gathered into batches. */
export interface Batching {
  /** The most operations in one batch. Default 256. */
  readonly size?: number | undefined
  /** The most batches under way in one lane. Default 4. */
  readonly concurrency?: number | undefined
  /** Keys of different lanes, such as shards, never share a batch or wait for each other. */
  readonly lane?: ((key: string) => string) | undefined
}

/** What a store must do. `Storage.make` adds batching, deadlines, renewal and retries. */
export interface Backend {
  /**
   * Applies each operation atomically, in any order, and gives one reply for each, in the order asked. A key can occur
   * more than once. A store inside this process may return the replies themselves.
   */
  readonly execute: (
    operations: ReadonlyArray<Operation>
  ) => Effect.Effect<ReadonlyArray<Reply>, unknown> | ReadonlyArray<Reply>
  /** The key's live record, if it has one. */
  readonly inspect: (key: string) => Effect.Effect<StoredRecord | undefined, unknown>
  /** A page of the live records whose keys start with `prefix`. `state` is a hint: other records are dropped later. */
  readonly list: (query: {
    readonly prefix: string
    readonly state: State | undefined
    readonly cursor: string | undefined
  }) => Effect.Effect<Page, unknown>
  /** Deletes the key's record atomically. Without `force`, a live claim stays and the answer is `inFlight`. */
  readonly forget: (key: string, force: boolean) => Effect.Effect<"forgotten" | "absent" | "inFlight", unknown>
  readonly batching?: Batching | undefined
  /** What sets these keys apart from equal ones on the same server, such as a prefix. It is part of `downstreamKey`. */
  readonly keyPrefix?: string | undefined
  /** True if the records die with this process. Default false. */
  readonly isVolatile?: boolean | undefined
}

/** The three operations, for a store that takes them one at a time. */
export interface Operations {
  readonly claim: (claim: Claim) => Effect.Effect<Accepted | Held | Processed | Unreadable | Locked, unknown>
  readonly confirm: (confirm: Confirm) => Effect.Effect<Accepted | Taken | Locked, unknown>
  readonly release: (release: Release) => Effect.Effect<unknown, unknown>
}

/** Makes a backend's `execute` from single operations. They run concurrently, and each fails alone. */
export const eachOperation = (store: Operations): Backend["execute"] => {
  const apply = (operation: Operation): Effect.Effect<Reply, unknown> => {
    if (operation._tag === "Claim") return store.claim(operation)
    if (operation._tag === "Confirm") return store.confirm(operation)
    return Effect.as(store.release(operation), Reply.accepted)
  }
  return (operations) =>
    Effect.forEach(
      operations,
      (operation) =>
        Effect.catchAllCause(
          Effect.suspend(() => apply(operation)),
          (cause) => Effect.succeed<Reply>({ _tag: "Failed", cause: Cause.squash(cause) })
        ),
      { concurrency: "unbounded" }
    )
}
