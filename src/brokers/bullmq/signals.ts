import { RATE_LIMIT_ERROR } from "bullmq"
import type { Signal } from "../shared/types.js"

const moves = new Set(["DelayedError", "WaitingError", "WaitingChildrenError"])

// BullMQ also goes by name and message, so an error from another installed copy of it counts.
const read = (error: unknown): Signal | undefined => {
  if (!(error instanceof Error)) return undefined
  if (moves.has(error.name) || error.message === RATE_LIMIT_ERROR) return { _tag: "Moved", error }
  return error.name === "UnrecoverableError" ? { _tag: "GiveUp", error } : undefined
}

/** Reads an error with which a handler steers BullMQ. `Effect.tryPromise` makes it the `cause` of another. */
export const signalOf = (error: unknown): Signal | undefined =>
  read(error) ?? (error instanceof Error ? read(error.cause) : undefined)
