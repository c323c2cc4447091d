import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import { constVoid, identity } from "effect/Function"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { withoutTransaction } from "../compat/sqlContext.js"
import type { Lease } from "../core/Lease.js"
import { type Call, currentCall } from "./Call.js"
import type { Claimed } from "./Options.js"
import { watchLease } from "./runHandler.js"
import { settle } from "./settle.js"

const outsideItsTransaction =
  "This claim's transaction is not in the context here, so writes would not join it. Call claim and confirm in one block, with no withSpan or provide around claim alone"

/** Hands a lease to the caller's own code, and ties it to the caller's Scope. */
export const scopedClaim = (call: Call, lease: Lease): Effect.Effect<Claimed<unknown, unknown>, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { transaction } = lease
    const stopWatching = watchLease(call, lease, constVoid)
    yield* Effect.addFinalizer(() => {
      stopWatching()
      return call.isRunning ? Effect.orDie(settle(call, lease, undefined, Effect.void)) : Effect.void
    })
    yield* Effect.locallyScoped(currentCall, call)
    // The work between claim and confirm joins the guard's transaction, if it has one.
    if (transaction !== undefined) yield* Effect.locallyScopedWith(FiberRef.currentContext, transaction.provide)
    const confirmOnce = (isFinalError: boolean) => (value: unknown) =>
      Effect.contextWithEffect((context: Context.Context<never>) => {
        if (!call.isRunning) return Effect.dieMessage("This claim is confirmed or released already")
        if (transaction?.isIn(context) === false) return Effect.dieMessage(outsideItsTransaction)
        // What follows in this Scope is no longer under the claim.
        return FiberRef.update(currentCall, (current) => (current === call ? call.outer : current)).pipe(
          Effect.zipRight(FiberRef.update(FiberRef.currentContext, transaction ? withoutTransaction : identity)),
          Effect.flatMap(() => settle(call, lease, { value, isFinalError }, Effect.void))
        )
      }).pipe(Effect.uninterruptible)
    return {
      // Callers read this before they write, so it is the last moment at which a refusal loses nothing.
      get _tag() {
        const reader = Option.getOrUndefined(Fiber.getCurrentFiber())
        if (reader === call.fiber && call.isRunning && transaction?.isIn(reader.currentContext) === false) {
          throw new Error(outsideItsTransaction)
        }
        return "Claimed" as const
      },
      confirm: confirmOnce(false),
      confirmFailure: confirmOnce(true),
      lost: lease.lost
    }
  })
