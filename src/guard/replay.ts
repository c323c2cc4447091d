import type * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Exit from "effect/Exit"
import { ResultUnavailable, StorageError } from "../core/Errors.js"
import type { Processed, Unreadable } from "../core/Backend.js"
import { finalErrorMark, parseOutcome } from "../core/outcome.js"
import type { Call } from "./Call.js"
import { fromJson } from "./codec.js"
import { noteSkip } from "./telemetry.js"

/** Tells a duplicate what the first run came to. Whatever the record holds, the handler does not run. */
export const replay = (call: Call, key: string, record: Processed | Unreadable): Effect.Effect<unknown, unknown> => {
  call.replayed = true
  return noteSkip(call, key, decode(call, key, record))
}

const decode = (call: Call, key: string, record: Processed | Unreadable): Exit.Exit<unknown, unknown> => {
  if (record._tag === "Unreadable") return unavailable(call, key, "unreadable")
  if (call.success === undefined && !record.outcome.startsWith(finalErrorMark)) return Exit.void
  const outcome = parseOutcome(record.outcome)
  if (outcome._tag === "Unavailable") return unavailable(call, key, outcome.reason)
  const codec = outcome._tag === "Success" ? call.success : call.failure
  const decoded = codec === undefined ? undefined : fromJson(codec, outcome.value)
  if (decoded === undefined || Either.isLeft(decoded)) return unavailable(call, key, "undecodable")
  return outcome._tag === "Success" ? Exit.succeed(decoded.right) : Exit.fail(decoded.right)
}

// A guard with no Schema has no ResultUnavailable in its type. Other code wrote this record, and can answer a retry.
const unavailable = (call: Call, key: string, reason: ResultUnavailable["reason"]): Exit.Exit<never, unknown> => {
  if (call.success !== undefined || call.failure !== undefined) return Exit.fail(new ResultUnavailable({ key, reason }))
  const detail =
    reason === "unreadable"
      ? "its record is in a format that this version cannot read"
      : "it is processed with a final error, and this guard has no failure Schema"
  return Exit.fail(new StorageError({ key, operation: "claim", detail }))
}
