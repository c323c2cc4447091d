import * as Effect from "effect/Effect"

/** How long a broker may take to answer while a Layer opens or closes, in milliseconds. */
export const patience = 10_000

/** Fails if `call` has not ended in time. It works in a finalizer too, where nothing is interruptible by default. */
export const inTime = <A, R>(call: Effect.Effect<A, unknown, R>, millis = patience): Effect.Effect<A, unknown, R> =>
  Effect.timeoutFail(Effect.interruptible(call), {
    duration: millis,
    onTimeout: () => new Error(`no answer within ${millis} ms`)
  })

/** Gives a step of closing its chance. Whatever it leaves unsettled, the broker delivers again. */
export const bestEffort = (step: Effect.Effect<unknown, unknown> | (() => Promise<unknown>)): Effect.Effect<unknown> =>
  // Effect passes an interruption on to a fiber's children even while that fiber is uninterruptible, but not to a daemon.
  inTime(Effect.isEffect(step) ? step : Effect.tryPromise(step)).pipe(Effect.exit, Effect.forkDaemon, Effect.flatten)
