import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import { dual } from "effect/Function"
import { toCount } from "../core/options.js"
import { namespaceOf } from "../guard/Namespace.js"
import type { AnySchema, Key, Requirements, Result, Returnable, TransactionChoice } from "../guard/Options.js"
import { type AnyGuarded, type AnyHandler, type AnyOptions, guardMessages } from "./guardMessages.js"
import type { Guarded, Lookup, MessageFailure, MessageGuard, MessageOptions } from "./MessageOptions.js"

export type { Guarded }

const guardQueue = (handler: AnyHandler, options: AnyOptions & { readonly subscriber: string | null }): AnyGuarded =>
  guardMessages(namespaceOf("queue", options.subscriber, "subscriber"), handler, options)

/**
 * Guards a queue consumer by each message's `id` and `source`. Ack when it succeeds. Take the id from the producer: a
 * broker's own id changes when the producer sends again.
 *
 * @example
 * const onOrder = QueueTier.withIdempotency(bill, { subscriber: "billing" })
 */
export const withIdempotency: MessageGuard<"queue"> = dual(2, guardQueue)

/**
 * Handles a list of messages together, and gives each one's `Exit` in the same order: ack the successes. One failure
 * does not stop the others, and their claims and confirms share round trips.
 *
 * @example
 * const exits = yield* QueueTier.batch(bill, { subscriber: "billing" })(messages)
 */
export const batch = <
  M,
  A extends Returnable<S>,
  E,
  R,
  S extends AnySchema = never,
  F extends AnySchema = never,
  P = never,
  T extends TransactionChoice = never,
  K extends Key = never,
  D extends boolean = false
>(
  handler: (message: M) => Effect.Effect<A, E, R>,
  options: MessageOptions<"queue", M, S, F, P, T, K, D> & {
    /** How many handlers run at once. Default 64. */
    readonly concurrency?: number | undefined
  }
): Guarded<
  Iterable<M>,
  Array<Exit.Exit<Result<S>, E | MessageFailure<S, F, P, D>>>,
  never,
  R | Requirements<T>,
  Lookup<M, K>
> => {
  const one = guardQueue(handler as AnyHandler, options as AnyOptions & typeof options)
  const concurrency = toCount("concurrency", options.concurrency ?? 64)
  const many = (messages: Iterable<M>): Effect.Effect<unknown, never, unknown> =>
    Effect.forEach(messages, (message) => Effect.exit(one(message)), { concurrency })
  return Object.assign(many as () => Effect.Effect<never>, { keyOf: one.keyOf })
}
