import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { isIdempotencyError } from "../core/Errors.js"
import type { Hold } from "../engine/Leases.js"

/**
 * Whether a guard inside this handler has failed, and not succeeded since. Whatever error the handler then ends with may
 * be that guard's under another name. It is about another key and can pass, so it must not be stored.
 */
export const hasInnerFailure = (hold: Hold | undefined): boolean => (hold?.innerFailures?.size ?? 0) > 0

/** Tells the enclosing guard how a call on `key` ends. `ownHold` gives that call's hold, if it came to run. */
export const reportTo = <A, E, R>(
  outer: Hold,
  key: string,
  call: Effect.Effect<A, E, R>,
  ownHold: () => Hold | undefined
): Effect.Effect<A, E, R> =>
  Effect.onExit(call, (exit) => {
    const hasFailed =
      Exit.isFailure(exit) && (hasInnerFailure(ownHold()) || [...Cause.failures(exit.cause)].some(isIdempotencyError))
    if (hasFailed) (outer.innerFailures ??= new Set()).add(key)
    else outer.innerFailures?.delete(key)
    return Effect.void
  })
