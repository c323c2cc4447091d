import * as Effect from "effect/Effect"
import * as Effectable from "effect/Effectable"
import type * as Exit from "effect/Exit"

/** `Effect.suspend`, but `andThen` runs it on the spot. A trip through Effect's run loop would slow every call. */
export class Suspended<A, E> extends Effectable.Class<A, E> {
  readonly runSuspended: () => Effect.Effect<A, E>

  constructor(run: () => Effect.Effect<A, E>) {
    super()
    this.runSuspended = run
  }

  commit(): Effect.Effect<A, E> {
    return this.runSuspended()
  }
}

export const isSuspended = (effect: object): boolean => "runSuspended" in effect

/** `flatMap`, but at once if `self` needs no wait. Only for code that is running on its fiber, and returns the result. */
export const andThen = <A, E, R, B, E2, R2>(
  self: Effect.Effect<A, E, R>,
  next: (value: A) => Effect.Effect<B, E2, R2>
): Effect.Effect<B, E | E2, R | R2> => {
  const started = (self as Partial<Suspended<A, E>>).runSuspended?.() ?? self
  const exit = started as Exit.Exit<A, E>
  return exit._tag === "Success" ? next(exit.value) : Effect.flatMap(started, next)
}
