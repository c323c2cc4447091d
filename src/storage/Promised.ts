import * as Effect from "effect/Effect"
import * as Effectable from "effect/Effectable"
import { identity } from "effect/Function"

/** An Effect that is only a promise. The batcher starts it directly, which spares each batch a fiber. */
export class Promised<A> extends Effectable.Class<A, unknown> {
  readonly start: () => Promise<A>

  constructor(start: () => Promise<A>) {
    super()
    this.start = start
  }

  commit(): Effect.Effect<A, unknown> {
    return Effect.tryPromise({ try: this.start, catch: identity })
  }
}
