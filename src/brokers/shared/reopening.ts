import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"

/** Opens a connection, which calls `lost` once it is of no more use. */
export type Open<A> = (lost: () => void) => Effect.Effect<A, unknown, Scope.Scope>

/**
 * Gives the way to a connection that is opened on first use, and again after it failed to open or called `lost`. Each
 * has a fiber that keeps its Scope open, so a caller that gives up neither cancels nor repeats the opening.
 */
export const reopening = <A>(open: Open<A>): Effect.Effect<Effect.Effect<A, unknown>, never, Scope.Scope> =>
  Effect.map(FiberSet.makeRuntime(), (fork) => {
    let current: Deferred.Deferred<A, unknown> | undefined

    const start = (opened: Deferred.Deferred<A, unknown>): Deferred.Deferred<A, unknown> => {
      const ended = Effect.unsafeMakeLatch()
      const lost = (): void => {
        if (current === opened) current = undefined
        ended.unsafeOpen()
      }
      current = opened
      const opening = Effect.tapErrorCause(open(lost), () => Effect.sync(lost))
      const keepOpen = Effect.zipRight(Effect.intoDeferred(opening, opened), ended.await)
      fork(Effect.interruptible(Effect.scoped(keepOpen))).addObserver(() =>
        Deferred.unsafeDone(opened, Effect.fail(new Error("the Layer is closed")))
      )
      return opened
    }
    return Effect.flatMap(Deferred.make<A, unknown>(), (fresh) => Deferred.await(current ?? start(fresh)))
  })
