import * as Effect from "effect/Effect"
import * as Effectable from "effect/Effectable"
import { identity } from "effect/Function"

/** An Effect that is only a promise. The batcher starts it directly, which spares each batch a fiber. */
export class Promised<A> extends Effectable.Class<A, unknown> {
  readonly startPromise: () => Promise<A>

  constructor(start: () => Promise<A>) {
    super()
    this.startPromise = start
  }

  commit(): Effect.Effect<A, unknown> {
    return Effect.tryPromise({ try: this.startPromise, catch: identity })
  }
}

/** By shape, because a backend may come from another installed copy of this package. */
export const isPromised = <A>(effect: Effect.Effect<A, unknown>): effect is Promised<A> => "startPromise" in effect
