import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"

/** `flatMap`, but at once if `self` is a finished success. For code that is already running on its fiber. */
export const andThen = <A, E, R, B, E2, R2>(
  self: Effect.Effect<A, E, R>,
  next: (value: A) => Effect.Effect<B, E2, R2>
): Effect.Effect<B, E | E2, R | R2> => {
  const exit = self as Exit.Exit<A, E>
  return exit._tag === "Success" ? next(exit.value) : Effect.flatMap(self, next)
}
