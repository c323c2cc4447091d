import * as Cause from "effect/Cause"
import * as Data from "effect/Data"

/** A consumer could not start: the broker is out of reach, or its queue is missing or unfit. */
export class BrokerError extends Data.TaggedError("BrokerError")<{
  /** What went wrong. The client's error object is dropped, because it can hold credentials. */
  readonly message: string
}> {}

/** An error's text. Node's error for a refused connection to several addresses has none of its own. */
export const textOf = (error: unknown): string => {
  if (Cause.isUnknownException(error)) return textOf(error.error)
  if (error instanceof AggregateError && error.errors.length > 0) return textOf(error.errors[0])
  return error instanceof Error ? error.message || error.name : String(error)
}
