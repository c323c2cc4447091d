import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import { identity } from "effect/Function"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { withoutTransaction } from "../compat/sqlContext.js"
import type { Claimed } from "./Options.js"
import type { Hold } from "../engine/Leases.js"
import { type Call, currentCall } from "./Call.js"
import { noteRun } from "./telemetry.js"

/** The guard's own two ways to end a hold. */
interface Settlement {
  readonly confirm: (call: Call, hold: Hold, value: unknown, isFinalError: boolean) => ReturnType<Hold["confirm"]>
  readonly release: (call: Call, hold: Hold) => Effect.Effect<void>
}

const outsideItsTransaction =
  "This claim's transaction is not in the context here, so writes would not join it. Call claim and confirm in one block, with no withSpan or provide around claim alone"

/** Hands a hold to the caller's own code, and ties it to the caller's Scope. */
export const scopedClaim = (
  call: Call,
  hold: Hold,
  { confirm, release }: Settlement
): Effect.Effect<Claimed<unknown, unknown>, never, Scope.Scope> =>
  Effect.gen(function* () {
    noteRun(call)
    const stopped = Effect.unsafeMakeLatch(hold.stopped !== undefined)
    hold.onStop = () => stopped.unsafeOpen()
    yield* Effect.addFinalizer(() => (hold.running ? release(call, hold) : Effect.void))
    yield* Effect.locallyScoped(currentCall, hold)
    // The work between claim and confirm joins the guard's transaction, if it has one.
    if (call.transactions !== undefined)
      yield* Effect.locallyScopedWith(FiberRef.currentContext, (context) => hold.provide(context))
    const confirmOnce = (isFinalError: boolean) => (value: unknown) =>
      Effect.contextWithEffect((context: Context.Context<never>) => {
        if (!hold.running) return Effect.dieMessage("This claim is confirmed or released already")
        if (!hold.isProvided(context)) return Effect.dieMessage(outsideItsTransaction)
        // What follows in this Scope is no longer under the claim.
        return FiberRef.update(currentCall, (current) => (current === hold ? call.outer : current)).pipe(
          Effect.zipRight(
            FiberRef.update(FiberRef.currentContext, call.transactions === undefined ? identity : withoutTransaction)
          ),
          Effect.flatMap(() => confirm(call, hold, value, isFinalError))
        )
      }).pipe(Effect.uninterruptible)
    const lost = Effect.flatMap(stopped.await, () => Effect.fail(hold.lost()!))
    return {
      // Callers read this before they write, so it is the last moment at which a refusal loses nothing.
      get _tag() {
        const reader = Option.getOrUndefined(Fiber.getCurrentFiber())
        if (reader === call.caller && hold.running && !hold.isProvided(reader.currentContext)) {
          throw new Error(outsideItsTransaction)
        }
        return "Claimed" as const
      },
      confirm: confirmOnce(false),
      confirmFailure: confirmOnce(true),
      lost
    }
  })
