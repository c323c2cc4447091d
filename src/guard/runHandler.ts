import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as FiberId from "effect/FiberId"
import { constVoid } from "effect/Function"
import * as Option from "effect/Option"
import * as Tracer from "effect/Tracer"
import { forkStandIn, handBack, microsOf, startBeside } from "../compat/fibers.js"
import { isSignal } from "../compat/Signal.js"
import type { ClaimLost } from "../core/Errors.js"
import type { Lease } from "../core/Lease.js"
import { type Call, currentCall } from "./Call.js"
import { graceLeft, microsPerMilli, rememberGrace } from "./grace.js"
import { settingsOf } from "./policy.js"

/**
 * Runs a handler on a fiber of its own, and gives its Exit. A lost lease interrupts it at once, and its caller's
 * interruption only after `grace`. `Effect.uninterruptible` could do that too, but would disable the handler's timeouts.
 */
export const runHandler = <A, E, R>(
  call: Call,
  lease: Lease,
  handler: Effect.Effect<A, E, R>
): Effect.Effect<Exit.Exit<A, E>> => {
  const { fiber: caller, span } = call
  let context = caller.currentContext
  if (span !== undefined) context = Context.add(context, Tracer.ParentSpan, span)
  if (lease.transaction !== undefined) context = lease.transaction.provide(context)
  const standIn = forkStandIn(caller, context, currentCall, call, handler)
  const { fiber } = standIn
  const finished = fiber.unsafePoll()
  if (finished !== null) return handBack(standIn, finished)

  const interrupt = (): void => fiber.unsafeInterruptAsFork(caller.id())
  const stopWatching = watchLease(call, lease, interrupt)
  const ended = Effect.async<Exit.Exit<A, E>>((resume) =>
    fiber.addObserver((exit) => {
      stopWatching()
      resume(handBack(standIn, exit))
    })
  )
  return Effect.catchAllCause(call.restore(ended), (interruption) => {
    const left = startCallersGrace(call, interruption)
    const expire = (): void => stop(call, undefined, interrupt)
    if (left <= 0) expire()
    else if (left < Infinity) fiber.addObserver(startBeside(caller, Effect.delay(Effect.sync(expire), left)))
    return ended
  })
}

/** For a handler that takes time: calls `interrupt` if its lease is lost. Gives the function that stops watching. */
export const watchLease = (call: Call, { lost }: Lease, interrupt: () => void): (() => void) => {
  call.startedAt = microsOf(call.fiber)
  const onLost = (error: ClaimLost): void => stop(call, error, interrupt)
  if (!isSignal(lost)) return startBeside(call.fiber, Effect.match(lost, { onFailure: onLost, onSuccess: constVoid }))
  lost.onFailure(onLost)
  return constVoid
}

const stop = (call: Call, loss: ClaimLost | undefined, interrupt: () => void): void => {
  if (call.stoppedAt !== undefined) return
  call.stoppedAt = microsOf(call.fiber)
  call.graceFrom ??= call.stoppedAt
  call.loss = loss
  if (loss !== undefined) call.metrics.lostClaims(1)
  interrupt()
}

const startCallersGrace = (call: Call, interruption: Cause.Cause<unknown>): number => {
  const { fiber } = call
  const { endedGraces } = settingsOf(call.store)
  const interruptor = Option.getOrElse(Cause.interruptOption(interruption), () => FiberId.none)
  const now = microsOf(fiber)
  if (call.input.policy.callerGivesGrace === true) call.graceFrom ??= now - call.limits.grace * microsPerMilli
  const left = graceLeft(call, endedGraces, interruptor, now)
  fiber.addObserver(() => rememberGrace(endedGraces, { from: call.graceFrom!, interruptor, endedAt: microsOf(fiber) }))
  // Without a key no retry could replay the run, so there is nothing to finish it for.
  return call.key === undefined && !call.batchKeys?.length ? 0 : left
}
