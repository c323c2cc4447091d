import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as FiberId from "effect/FiberId"
import * as FiberRef from "effect/FiberRef"
import * as FiberRefs from "effect/FiberRefs"
import * as Option from "effect/Option"
import * as Runtime from "effect/Runtime"
import * as RuntimeFlags from "effect/RuntimeFlags"
import * as Tracer from "effect/Tracer"
import type { Hold } from "../engine/Leases.js"
import { type Call, currentCall } from "./Call.js"

type Locals = FiberRefs.FiberRefs["locals"]

// A failure travels as a value, so that Effect does not log it as unhandled.
class Kept<E> {
  readonly cause: Cause.Cause<E>

  constructor(cause: Cause.Cause<E>) {
    this.cause = cause
  }
}

const keepCause = <E>(cause: Cause.Cause<E>): Effect.Effect<Kept<E>> => Exit.succeed(new Kept(cause))

interface FiberInside {
  readonly _fiberRefs: FiberRefs.FiberRefs
  readonly currentRuntimeFlags: RuntimeFlags.RuntimeFlags
}

// Read, never written. The public `getFiberRefs` copies them all each time, which was a sixth of a call in memory.
const insideOf = (fiber: Fiber.RuntimeFiber<unknown, unknown>): FiberInside => fiber as unknown as FiberInside

const noRefs = FiberRefs.empty()

/**
 * Runs a handler on a fiber of its own, and gives its Exit. The caller's interruption reaches it only after `grace`;
 * `Effect.uninterruptible` could do that too, but would disable the handler's own timeouts.
 * In all else the fiber stands in for the caller: it starts with the caller's FiberRefs and hands changes back.
 */
export const runHandler = <A, E, R>(
  call: Call,
  hold: Hold,
  handler: Effect.Effect<A, E, R>
): Effect.Effect<Exit.Exit<A, E>> => {
  const { caller, span } = call
  const callerContext = caller.currentContext
  const context = hold.provide(span === undefined ? callerContext : Context.add(callerContext, Tracer.ParentSpan, span))
  const locals: Locals = new Map()
  insideOf(caller)._fiberRefs.locals.forEach((stack, ref) => locals.set(ref, stack))
  const refs = FiberRefs.unsafeMake(locals)
  const runtimeFlags = RuntimeFlags.enable(insideOf(caller).currentRuntimeFlags, RuntimeFlags.Interruption)
  const runtime = Runtime.make({ context: context as Context.Context<R>, runtimeFlags, fiberRefs: noRefs })
  const fiber = Runtime.runFork(runtime, Effect.catchAllCause(handler, keepCause), {
    updateRefs: (_, id) => {
      locals.set(currentCall, [[id, hold]])
      if (context !== callerContext) locals.set(FiberRef.currentContext, [[id, context]])
      locals.delete(FiberRef.interruptedCause)
      return refs
    }
  })
  const finished = fiber.unsafePoll()
  if (finished !== null) return handBack(fiber, refs, finished)

  hold.onStop = () => fiber.unsafeInterruptAsFork(caller.id())
  if (hold.stopped !== undefined) hold.onStop()
  const ended = Effect.async<Exit.Exit<A, E>>((resume) => {
    fiber.addObserver((exit) => resume(handBack(fiber, refs, exit)))
  })
  return Effect.catchAllCause(call.restore(ended), (interruption) => {
    hold.interrupt(
      caller,
      Option.getOrElse(Cause.interruptOption(interruption), () => FiberId.none)
    )
    return ended
  })
}

const handBack = <A, E>(
  fiber: Fiber.RuntimeFiber<unknown>,
  before: FiberRefs.FiberRefs,
  ended: Exit.Exit<A | Kept<E>>
): Effect.Effect<Exit.Exit<A, E>> => {
  const failed = Exit.isSuccess(ended) && ended.value instanceof Kept ? ended.value : undefined
  let effect: Effect.Effect<Exit.Exit<A, E>> = Exit.succeed(
    failed === undefined ? (ended as Exit.Exit<A>) : Exit.failCause(failed.cause)
  )
  const after = insideOf(fiber)._fiberRefs
  if (after === before) return effect
  after.locals.forEach((stack, ref) => {
    const previous = before.locals.get(ref)
    if (stack === previous || ref === FiberRef.currentRuntimeFlags || ref === FiberRef.interruptedCause) return
    const value: unknown = stack[0][1]
    if (value !== (previous === undefined ? FiberRefs.getOrDefault(noRefs, ref) : previous[0][1]))
      effect = Effect.zipRight(FiberRef.set(ref, value), effect)
  })
  return effect
}
