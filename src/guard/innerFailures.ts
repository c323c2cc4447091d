import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { isIdempotencyError } from "../core/Errors.js"
import type { Call } from "./Call.js"

/**
 * Whether a guard inside this handler has failed, and not succeeded since. Whatever error the handler then ends with may
 * be that guard's under another name. It is about another key and can pass, so it must not be stored. The same goes
 * for a `cause` that holds a guard's error.
 */
export const hasInnerFailure = (call: Call | undefined, cause?: Cause.Cause<unknown>): boolean =>
  (call?.innerFailures?.size ?? 0) > 0 || (cause !== undefined && [...Cause.failures(cause)].some(isIdempotencyError))

/** Tells the enclosing guard how the work on `key` ends. A key that was refused has no `inner` call. */
export const reportTo = <A, E, R>(
  outer: Call,
  key: string,
  work: Effect.Effect<A, E, R>,
  inner: Call | undefined
): Effect.Effect<A, E, R> =>
  Effect.onExit(work, (exit) => {
    if (Exit.isFailure(exit) && hasInnerFailure(inner, exit.cause)) (outer.innerFailures ??= new Set()).add(key)
    else outer.innerFailures?.delete(key)
    return Effect.void
  })
