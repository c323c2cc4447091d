import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import { andThen, isSuspended } from "../compat/andThen.js"
import type { ClaimLost, StorageError } from "../core/Errors.js"
import type { Lease } from "../core/Lease.js"
import { finalErrorMark, noOutcome, notStored } from "../core/outcome.js"
import type { Call } from "./Call.js"
import { finalError, toJson } from "./codec.js"
import { hasInnerFailure } from "./innerFailures.js"
import type { AnyEffect } from "./Options.js"
import { runHandler } from "./runHandler.js"
import { warnNotStored } from "./telemetry.js"

/** What duplicates will get: a result, or an error that no retry can change. */
export interface Ending {
  readonly value: unknown
  readonly isFinalError: boolean
}

/** Runs the handler under its lease. A success or a final error is confirmed, and anything else frees the key. */
export const runAndSettle = (call: Call, lease: Lease, handler: AnyEffect): AnyEffect =>
  andThen(runHandler(call, lease, handler), (exit) => {
    if (Exit.isSuccess(exit)) return settle(call, lease, { value: exit.value, isFinalError: false }, exit)
    // Which message of a group an error belongs to is known only once it has failed alone.
    const error = call.isGroup || hasInnerFailure(call) ? Option.none() : finalError(call.failure, exit.cause)
    if (Option.isSome(error)) return settle(call, lease, { value: error.value, isFinalError: true }, exit)
    const lost = Cause.isInterrupted(exit.cause) ? call.loss : undefined
    return settle(call, lease, undefined, lost === undefined ? exit : Exit.fail(lost))
  })

/** Confirms the ending, or with none releases the key, and then goes on with `next`. Run the result at once. */
export const settle = <A, E>(
  call: Call,
  lease: Lease,
  ending: Ending | undefined,
  next: Effect.Effect<A, E>
): Effect.Effect<A, E | ClaimLost | StorageError> => {
  call.isRunning = false
  if (ending === undefined) {
    if (call.key !== undefined) call.metrics.releases(1)
    return andThen(lease.release, () => next)
  }
  const { isFinalError, value } = ending
  const codec = isFinalError ? call.failure : call.success
  let problem: string | undefined
  // The work is done, so the key is confirmed even where its result cannot be stored.
  const outcome = (): string => {
    const json = toJson(codec!, value, call.limits.maxResultBytes)
    if (Either.isLeft(json)) problem = json.left
    return (isFinalError ? finalErrorMark : "") + (Either.isRight(json) ? json.right : notStored)
  }
  const confirmed = lease.confirm(codec === undefined || call.key === undefined ? noOutcome : outcome, isFinalError)
  // A decorator's confirm can fail before it reaches the engine's, which would go on renewing the lease.
  const settled = isSuspended(confirmed) ? confirmed : Effect.onError(confirmed, () => lease.release)
  return andThen(settled, () => (problem === undefined ? next : Effect.zipRight(warnNotStored(call, problem), next)))
}
