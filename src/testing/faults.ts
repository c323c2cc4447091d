import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { FiberGroup } from "../compat/FiberGroup.js"
import { type Backend, type Operation, Reply } from "../core/Backend.js"
import { failed } from "../core/failure.js"
import { type DurationInput, toMillis } from "../core/options.js"
import * as Storage from "../Storage.js"

/** What can go wrong with one storage operation. */
export type StorageFault =
  /** It fails, and nothing is written. */
  | { readonly _tag: "ErrorBefore" }
  /** It is written, and then reported as failed. */
  | { readonly _tag: "ErrorAfter" }
  /** It is written, and no reply ever comes. */
  | { readonly _tag: "LostReply" }
  /** The key is locked, and nothing is written. */
  | { readonly _tag: "Locked" }
  /** It is written, the reply is lost, and the driver sends it again after `duration`. */
  | { readonly _tag: "Resend"; readonly duration: DurationInput }
  /** It reaches the store only after `duration`, even if its sender has given up. */
  | { readonly _tag: "Delay"; readonly duration: DurationInput }
  /** It is written at once, and the reply takes `duration`. */
  | { readonly _tag: "SlowReply"; readonly duration: DurationInput }
  /** For `duration`, this operation and all later ones are held up. Then they land. */
  | { readonly _tag: "Partition"; readonly duration: DurationInput }
  /** For `duration`, this operation and all later ones fail. */
  | { readonly _tag: "Outage"; readonly duration: DurationInput }

/** Chooses an operation's fault; `undefined` lets it through. */
export type ChooseFault = (operation: Operation) => StorageFault | undefined

/**
 * Wraps the Storage that it is given, and breaks the operations that you choose: by a function, or by a list that
 * claims, renewals, confirms and releases use up in order. Its delays follow Effect's Clock.
 *
 * @example
 * faultyStorage([undefined, { _tag: "LostReply" }]).pipe(Layer.provide(MemoryStorage.layer()))
 */
export const faultyStorage = (
  faults: ChooseFault | ReadonlyArray<StorageFault | undefined>
): Layer.Layer<Storage.Storage, never, Storage.Storage> =>
  Layer.scoped(
    Storage.Storage,
    Effect.gen(function* () {
      const { backend, options } = yield* Storage.Storage
      let next = 0
      const choose = typeof faults === "function" ? faults : () => faults[next++]
      return yield* Storage.make(breakBackend(backend, choose, yield* makeNetwork(0)), options)
    })
  )

/** What carries operations to a store. They travel on its fibers, so they land even if their sender has died. */
export interface Network {
  readonly fibers: FiberGroup
  readonly now: () => number
  /** Milliseconds each way. */
  readonly latency: number
}

export const makeNetwork = (latency: number): Effect.Effect<Network, never, Scope.Scope> =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    const fibers = new FiberGroup(yield* Effect.runtime<never>())
    yield* Effect.addFinalizer(() => Effect.sync(() => fibers.end()))
    return { fibers, now: () => clock.unsafeCurrentTimeMillis(), latency }
  })

/** A fault's duration in milliseconds. */
export const millisOf = (duration: DurationInput): number => toMillis("A fault's duration", duration, { zero: true })

/** What `execute` gave, as an Effect. */
export const repliesOf = (sent: ReturnType<Backend["execute"]>): Effect.Effect<ReadonlyArray<Reply>, unknown> =>
  Effect.isEffect(sent) ? sent : Effect.succeed(sent)

const injected = "a fault injected by the test"
// Effect.never would start a real interval.
const silence = Effect.async<never>(() => {})

export const breakBackend = (backend: Backend, choose: ChooseFault, network: Network): Backend => {
  const { fibers, latency, now } = network
  const after = <A, E>(millis: number, effect: Effect.Effect<A, E>): Effect.Effect<A, E> =>
    millis > 0 ? Effect.delay(effect, Duration.millis(millis)) : effect
  let heldUntil = -Infinity
  let refusedUntil = -Infinity

  const reach = <A>(ask: () => Effect.Effect<A, unknown>): Effect.Effect<A, unknown> =>
    Effect.suspend(() => (now() < refusedUntil ? Effect.fail(injected) : after(heldUntil - now(), Effect.suspend(ask))))
  const apply = (operations: ReadonlyArray<Operation>): Effect.Effect<ReadonlyArray<Reply>, unknown> =>
    reach(() => repliesOf(backend.execute(operations)))

  const suffer = (operation: Operation, fault: StorageFault | undefined): Effect.Effect<Reply, unknown> => {
    const write = Effect.map(apply([operation]), (replies) => replies[0]!)
    switch (fault?._tag) {
      case undefined:
        return write
      case "ErrorBefore":
        return Effect.succeed(failed(injected))
      case "ErrorAfter":
        return Effect.as(write, failed(injected))
      case "LostReply":
        return Effect.zipRight(write, silence)
      case "Locked":
        return Effect.succeed(Reply.locked)
      case "Resend":
        return Effect.zipRight(write, after(millisOf(fault.duration), write))
      case "Delay":
        return after(millisOf(fault.duration), write)
      case "SlowReply":
        return Effect.zipLeft(write, after(millisOf(fault.duration), Effect.void))
      case "Partition":
        heldUntil = Math.max(heldUntil, now() + millisOf(fault.duration))
        return write
      case "Outage":
        refusedUntil = Math.max(refusedUntil, now() + millisOf(fault.duration))
        return write
      default:
        throw new TypeError(`Not a storage fault: ${JSON.stringify(fault)}`)
    }
  }

  return {
    batching: backend.batching,
    keyPrefix: backend.keyPrefix,
    isVolatile: backend.isVolatile,
    execute: (operations) => {
      const faults = operations.map((operation) => choose(operation))
      const isSound = faults.every((fault) => fault === undefined)
      if (isSound && latency === 0 && now() >= Math.max(heldUntil, refusedUntil)) return backend.execute(operations)
      const work = isSound
        ? apply(operations)
        : Effect.all(
            operations.map((operation, index) => suffer(operation, faults[index])),
            { concurrency: "unbounded" }
          )
      const trip = Effect.flatMap(after(latency, Effect.exit(work)), (exit) => after(latency, Effect.succeed(exit)))
      return Effect.async((resume) => fibers.fork(trip).addObserver((exit) => resume(Effect.flatten(exit))))
    },
    inspect: (key) => reach(() => backend.inspect(key)),
    list: (query) => reach(() => backend.list(query)),
    forget: (key, force) => reach(() => backend.forget(key, force))
  }
}
