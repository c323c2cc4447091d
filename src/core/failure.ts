import type { Failed } from "./Backend.js"
import { StorageError } from "./Errors.js"

export const layerClosed = "the Layer is closed"

export const failed = (cause: unknown): Failed => ({ _tag: "Failed", cause })

/** A driver's error as one line. Only the innermost message is kept: the object may hold payloads or credentials. */
export const describe = (cause: unknown, depth: number = 0): string => {
  if (!(cause instanceof Error)) return typeof cause === "string" ? cause : "the backend failed without a message"
  const inner: unknown = cause instanceof AggregateError ? cause.errors[0] : cause.cause
  if (inner instanceof Error && depth < 8) return describe(inner, depth + 1)
  return (cause.message || cause.name).replace(/\s+/g, " ").slice(0, 400)
}

export const storageError = (operation: StorageError["operation"], key: string, cause: unknown): StorageError =>
  new StorageError({ key, operation, detail: describe(cause) })
