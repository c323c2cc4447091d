import type * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import * as FiberRefs from "effect/FiberRefs"
import * as Runtime from "effect/Runtime"
import * as RuntimeFlags from "effect/RuntimeFlags"

export type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>

/** The time on a fiber's Clock, in microseconds that never jump when the wall clock is set. */
export const microsOf = (fiber: AnyFiber): number =>
  Number(Context.get(fiber.currentDefaultServices, Clock.Clock).unsafeCurrentTimeNanos() / 1000n)

/** Starts interruptible work on a fiber's Clock and scheduler, and gives the function that stops it. */
export const startBeside = (fiber: AnyFiber, work: Effect.Effect<unknown>): (() => void) => {
  const fiberRefs = FiberRefs.delete(fiber.getFiberRefs(), FiberRef.interruptedCause)
  const started = Runtime.runFork(Runtime.make({ ...Runtime.defaultRuntime, fiberRefs }), work)
  return () => started.unsafeInterruptAsFork(fiber.id())
}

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
const insideOf = (fiber: AnyFiber): FiberInside => fiber as unknown as FiberInside

const noRefs = FiberRefs.empty()

/** A fiber that stands in for its caller: it starts with the caller's FiberRefs, and hands changes back. */
export interface StandIn<A, E> {
  readonly fiber: Fiber.RuntimeFiber<A | Kept<E>>
  readonly refs: FiberRefs.FiberRefs
}

/** Starts `effect` at once, with `context` and with `ref` set. The caller's interruption does not reach it. */
export const forkStandIn = <A, E, R, Value>(
  caller: AnyFiber,
  context: Context.Context<never>,
  ref: FiberRef.FiberRef<Value>,
  value: Value,
  effect: Effect.Effect<A, E, R>
): StandIn<A, E> => {
  const locals: Locals = new Map()
  insideOf(caller)._fiberRefs.locals.forEach((stack, each) => locals.set(each, stack))
  const refs = FiberRefs.unsafeMake(locals)
  const runtimeFlags = RuntimeFlags.enable(insideOf(caller).currentRuntimeFlags, RuntimeFlags.Interruption)
  const runtime = Runtime.make({ context: context as Context.Context<R>, runtimeFlags, fiberRefs: noRefs })
  const fiber = Runtime.runFork(runtime, Effect.catchAllCause(effect, keepCause), {
    updateRefs: (_, id) => {
      locals.set(ref, [[id, value]])
      if (context !== caller.currentContext) locals.set(FiberRef.currentContext, [[id, context]])
      locals.delete(FiberRef.interruptedCause)
      return refs
    }
  })
  return { fiber, refs }
}

/** For the caller to run once its stand-in has ended: takes over its changes to FiberRefs, and gives its Exit. */
export const handBack = <A, E>(
  { fiber, refs: before }: StandIn<A, E>,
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
