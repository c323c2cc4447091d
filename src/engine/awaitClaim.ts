import * as Effect from "effect/Effect"
import type { Failed } from "../core/Backend.js"
import type { Pending } from "./Deadlines.js"
import type { Claimant } from "./Leases.js"
import type { Holds } from "./Engine.js"

/** Waits for a claim's answer. One that comes after the deadline, or after its caller has gone, is given to `undo`. */
export const awaitClaim = <A, B, E>(
  holds: Holds,
  claimant: Claimant,
  pending: Pending<A>,
  undo: (answer: A | Failed) => void,
  onAnswer: (answer: A | Failed) => Effect.Effect<B, E>
): Effect.Effect<B, E> => {
  claimant.request = pending
  pending.onLate = undo
  pending.isNewWork = claimant.outer?.running !== true
  return Effect.matchCauseEffect(claimant.restore(pending.await()), {
    onFailure: (interrupted) => {
      pending.listen(undo)
      holds.deadlines.withdraw(pending)
      return Effect.failCause(interrupted)
    },
    onSuccess: onAnswer
  })
}
