import * as Effect from "effect/Effect"
import type { Failed } from "../core/Backend.js"
import type { StorageError } from "../core/Errors.js"
import type { ClaimRequest, Found } from "../core/Lease.js"
import type { Pending } from "./Deadlines.js"
import type { Engine } from "./Engine.js"
import type { ActiveLease } from "./Leases.js"
import type { Reader } from "./SharedReads.js"

export type Claimed = Effect.Effect<ActiveLease | Found, StorageError>

/** One try at a claim. */
export class Attempt implements Reader {
  pending: Reader["pending"]

  constructor(
    readonly engine: Engine,
    readonly request: ClaimRequest,
    readonly restore: Reader["restore"] = request.caller.restore
  ) {}
}

/** Counts an answer from storage in the call's metrics. */
export const measured = <A extends { readonly _tag: string }>(
  { caller }: ClaimRequest,
  answer: A,
  latency: number
): A => {
  caller.metrics.storageLatency(latency)
  if (answer._tag === "Failed") caller.metrics.storageErrors(1)
  return answer
}

/** Waits for a claim's answer. One that comes after the deadline, or after its caller has gone, is given to `undo`. */
export const awaitClaim = <A, B, E>(
  attempt: Attempt,
  pending: Pending<A>,
  undo: (answer: A | Failed) => void,
  onAnswer: (answer: A | Failed) => Effect.Effect<B, E>
): Effect.Effect<B, E> => {
  attempt.pending = pending
  pending.onLate = undo
  pending.isNewWork = attempt.request.caller.outer?.isRunning !== true
  return Effect.matchCauseEffect(attempt.restore(pending.await(Effect.succeed)), {
    onFailure: (interrupted) => {
      pending.listen(undo)
      attempt.engine.deadlines.withdraw(pending)
      return Effect.failCause(interrupted)
    },
    onSuccess: onAnswer
  })
}
