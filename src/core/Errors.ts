import * as Duration from "effect/Duration"
import * as Schema from "effect/Schema"
import { sameInEveryCopy } from "./everyCopy.js"

/** What to do with the message after an error. */
export type NextStep = "retry" | "ack" | "dead-letter"

const quote = (key: string): string => JSON.stringify(key)

/** Another run holds the key, and did not finish within `wait`. Retry later; never ack, as that run may yet fail. */
export class InFlight extends Schema.TaggedError<InFlight>("effect-idempotency/InFlight")("InFlight", {
  /** The stored key. */
  key: Schema.String,
  /** A good moment to ask again: it grows with the claim's age, and never passes its expiry. */
  retryAfter: Schema.DurationFromMillis,
  /** Set where `Storage.forget` was refused. */
  operation: Schema.optional(Schema.Literal("forget"))
}) {
  /** Whether this call ran the handler. */
  readonly handlerRan: boolean = false
  /** What to do with the message. */
  readonly next: NextStep = "retry"

  override get message(): string {
    if (this.operation === "forget") {
      return `${quote(this.key)} is in flight, and was not forgotten. Storage.inspect names its holder: if that worker is dead, pass { force: true }, or for an open transaction end its connection.`
    }
    return `Another run holds ${quote(this.key)}. The handler did not run. Retry in ${Duration.format(this.retryAfter)}.`
  }
}

/** Storage failed, or was silent for the Layer's `timeout`. Retry later. */
export class StorageError extends Schema.TaggedError<StorageError>("effect-idempotency/StorageError")("StorageError", {
  /** The stored key, or for `list` the prefix. Empty while the Layer starts. */
  key: Schema.String,
  /** What was asked of storage. `commit` is the end of the guard's own transaction. */
  operation: Schema.Literal("start", "claim", "commit", "inspect", "list", "forget"),
  /** The driver's message. Its error object is dropped, because drivers attach payloads and credentials to it. */
  detail: Schema.String
}) {
  /** Whether this call ran the handler. If so, its writes either committed with the marker or were undone. */
  readonly handlerRan: boolean = this.operation === "commit"
  /** What to do with the message. */
  readonly next: NextStep = "retry"

  override get message(): string {
    if (this.operation === "start") return `Storage could not start: ${this.detail}`
    const advice =
      this.operation === "commit"
        ? " The handler ran; retry, and it runs again only if its writes were undone."
        : this.operation === "claim"
          ? " The handler did not run. Retry."
          : ""
    return `Storage failed to ${this.operation} ${quote(this.key)} (${this.detail}).${advice}`
  }
}

const lossReasons = {
  taken: "its claim lapsed or was forgotten, and is no longer this run's",
  maxRun: "it was still running after maxRun",
  closed: "the Storage Layer closed"
}

/** The handler started but its run does not count. Retry: that replays the run that did count, or runs afresh. */
export class ClaimLost extends Schema.TaggedError<ClaimLost>("effect-idempotency/ClaimLost")("ClaimLost", {
  /** The stored key. */
  key: Schema.String,
  /** Another worker took the key, the handler outran `maxRun`, or the Layer closed under it. */
  reason: Schema.Literal("taken", "maxRun", "closed")
}) {
  /** Whether this call ran the handler, in whole or in part. */
  readonly handlerRan: boolean = true
  /** What to do with the message. */
  readonly next: NextStep = "retry"

  override get message(): string {
    return `The run of ${quote(this.key)} was not confirmed: ${lossReasons[this.reason]}. The handler ran, in whole or in part. Retry.`
  }
}

/** The key was used before with another `fingerprint`. The sender has a bug, and a retry cannot help. */
export class KeyReused extends Schema.TaggedError<KeyReused>("effect-idempotency/KeyReused")("KeyReused", {
  /** The stored key. */
  key: Schema.String
}) {
  /** Whether this call ran the handler. */
  readonly handlerRan: boolean = false
  /** What to do with the message. */
  readonly next: NextStep = "dead-letter"

  override get message(): string {
    return `${quote(this.key)} was used before with another input. The handler did not run. Send a new input under a new key.`
  }
}

const unavailableReasons = {
  notStored: "is processed, but its result was too large or could not be encoded",
  undecodable: "is processed, but its stored result does not fit the Schema",
  unreadable: "has a record in a format that this version cannot read"
}

/** The key is spent but there is no result to replay. The handler is never run a second time for it. */
export class ResultUnavailable extends Schema.TaggedError<ResultUnavailable>("effect-idempotency/ResultUnavailable")(
  "ResultUnavailable",
  {
    /** The stored key. */
    key: Schema.String,
    /** With `unreadable`, it is not even known that the first run finished. */
    reason: Schema.Literal("notStored", "undecodable", "unreadable")
  }
) {
  /** Whether this call ran the handler. */
  readonly handlerRan: boolean = false
  /** What to do with the message. */
  readonly next: NextStep = this.reason === "unreadable" ? "dead-letter" : "ack"

  override get message(): string {
    return `${quote(this.key)} ${unavailableReasons[this.reason]}. The handler did not run, and a retry will not run it. Look the result up at its source.`
  }
}

/** A key, or the source or principal that scopes it, cannot be stored. A retry cannot help. */
export class InvalidKey extends Schema.TaggedError<InvalidKey>("effect-idempotency/InvalidKey")("InvalidKey", {
  /** The start of the refused text; empty if it was not text. */
  key: Schema.String,
  /** Which part of the identity was refused. */
  part: Schema.Literal("key", "source", "principal"),
  /** What is wrong with it, such as "is empty". */
  problem: Schema.String
}) {
  /** Whether this call ran the handler. */
  readonly handlerRan: boolean = false
  /** What to do with the message. */
  readonly next: NextStep = "dead-letter"

  override get message(): string {
    const shown = this.key === "" ? "" : ` ${quote(this.key)}`
    return `The ${this.part}${shown} ${this.problem}. The handler did not run. Send 1 to 1,024 bytes of text.`
  }
}

/** Every error that the guard can add. */
export type IdempotencyError = InFlight | StorageError | ClaimLost | KeyReused | ResultUnavailable | InvalidKey

const classes = [InFlight, StorageError, ClaimLost, KeyReused, ResultUnavailable, InvalidKey]
for (const type of classes) sameInEveryCopy(type._tag, type)

/** Tells the guard's errors from a handler's own. */
export const isIdempotencyError = (error: unknown): error is IdempotencyError =>
  classes.some((type) => error instanceof type)

/**
 * Whether an error is one of the guard's that a later attempt can get past. False for a handler's own errors.
 *
 * @example
 * guarded.pipe(Effect.retry({ while: isRetryable, schedule: Schedule.exponential("100 millis"), times: 5 }))
 */
export const isRetryable = (error: unknown): boolean => isIdempotencyError(error) && error.next === "retry"
