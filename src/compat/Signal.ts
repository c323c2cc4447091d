import * as Effect from "effect/Effect"
import * as Effectable from "effect/Effectable"
import * as Exit from "effect/Exit"

/** An Effect that waits until it is told to fail. It can also be listened to, which spares each handler a fiber. */
export class Signal<E extends object> extends Effectable.Class<never, E> {
  error: E | undefined = undefined
  #listeners: Array<(error: E) => void> | undefined = undefined

  fail(error: E): void {
    this.error = error
    for (const listener of this.#listeners?.splice(0) ?? []) listener(error)
  }

  onFailure(listener: (error: E) => void): void {
    if (this.error !== undefined) listener(this.error)
    else if (this.#listeners === undefined) this.#listeners = [listener]
    else this.#listeners.push(listener)
  }

  commit(): Effect.Effect<never, E> {
    return Effect.async((resume) => {
      const listener = (error: E): void => resume(Exit.fail(error))
      this.onFailure(listener)
      return Effect.sync(() => (this.#listeners = this.#listeners?.filter((other) => other !== listener)))
    })
  }
}

/** By shape, because a lease may come from another installed copy of this package. */
export const isSignal = <E extends object>(effect: Effect.Effect<never, E>): effect is Signal<E> =>
  "onFailure" in effect
