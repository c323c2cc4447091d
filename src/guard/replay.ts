import * as Duration from "effect/Duration"
import * as Either from "effect/Either"
import * as Exit from "effect/Exit"
import type { Held, Processed, Unreadable } from "../core/Backend.js"
import { InFlight, KeyReused, ResultUnavailable, StorageError } from "../core/Errors.js"
import { type Found, isReuse, type Wanted } from "../core/Lease.js"
import { finalErrorMark, parseOutcome } from "../core/outcome.js"
import type { Call } from "./Call.js"
import { fromJson } from "./codec.js"
import type { AnyEffect } from "./Options.js"
import { noteSkip } from "./telemetry.js"

/** Tells a duplicate what became of its key. Whatever the record holds, the handler does not run. */
export const answerDuplicate = (call: Call, { fingerprint, key }: Wanted, found: Found): AnyEffect => {
  if (found._tag !== "Unreadable" && isReuse(fingerprint, found)) return Exit.fail(new KeyReused({ key }))
  if (found._tag === "Held")
    return call.input.onInFlight ?? Exit.fail(new InFlight({ key, retryAfter: retryAfter(found) }))
  call.replayed = true
  return noteSkip(call, key, decode(call, key, found))
}

// A young run will probably end soon. An old one probably belongs to a dead worker, and ends when its claim lapses.
const retryAfter = ({ age, expiresIn }: Held): Duration.Duration =>
  Duration.millis(Math.ceil(Math.max(1, Math.min(Math.max(age, 1000), expiresIn, 300_000))))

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
