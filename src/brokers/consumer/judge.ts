import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Option from "effect/Option"
import { isIdempotencyError } from "../../core/Errors.js"
import { type Codec, finalError } from "../../guard/codec.js"

/** What a failed call of the guard means for its message. */
type Finding =
  /** The key is processed; only its result is missing. */
  | { readonly _tag: "Processed" }
  /** Nothing is wrong with the message: ask again after `delay`. */
  | { readonly _tag: "Blocked"; readonly delay: number }
  | { readonly _tag: "Outage" }
  /** The handler's fault, as far as can be told. It uses an attempt. */
  | { readonly _tag: "Failed" }
  /** No retry can help. */
  | { readonly _tag: "Hopeless" }

// `retryAfter` can point at the very end of a claim that is then renewed, or minutes ahead of one about to be released.
const shortestDelay = 250
const longestDelay = 30_000
const findingOfNext = { ack: "Processed", "dead-letter": "Hopeless", retry: "Failed" } as const

const obstacle = (error: unknown): Finding | undefined => {
  if (!isIdempotencyError(error)) return undefined
  if (error._tag === "InFlight") {
    const delay = Math.min(Math.max(Duration.toMillis(error.retryAfter), shortestDelay), longestDelay)
    return { _tag: "Blocked", delay }
  }
  // A hang (`maxRun`) and a failed commit can be the handler's doing, and would repeat for ever.
  if (error._tag === "ClaimLost" && error.reason !== "maxRun") return { _tag: "Blocked", delay: 1000 }
  return error._tag === "StorageError" && error.operation === "claim" ? { _tag: "Outage" } : undefined
}

/**
 * Once the handler has started, a guard's error can come from a guard inside it. Such an error may postpone the message,
 * but its `next` speaks of another key, and is never followed.
 */
export const judge = (cause: Cause.Cause<unknown>, handlerRan: boolean, failure: Codec | undefined): Finding => {
  if (Cause.isDie(cause)) return { _tag: "Failed" }
  const errors = [...Cause.failures(cause)]
  const [first] = errors
  if (!handlerRan && isIdempotencyError(first)) return obstacle(first) ?? { _tag: findingOfNext[first.next] }
  if (Option.isSome(finalError(failure, cause))) return { _tag: "Hopeless" }
  const obstacles = errors.map(obstacle)
  return (obstacles.includes(undefined) ? undefined : obstacles[0]) ?? { _tag: "Failed" }
}

const maxReasonLength = 1000

/** One line about a cause, short enough for a header. */
export const reasonOf = (cause: Cause.Cause<unknown>): string => {
  const [error] = Cause.prettyErrors(cause)
  if (error === undefined) return "The handler was interrupted"
  return oneLine(error.cause instanceof Error ? `${String(error)} (${error.cause.message})` : String(error))
}

export const oneLine = (text: string): string => text.slice(0, maxReasonLength).replace(/\s+/g, " ").toWellFormed()
