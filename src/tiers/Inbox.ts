import type { NonEmptyReadonlyArray } from "effect/Array"
import type * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import { dual } from "effect/Function"
import { guardBatch } from "../guard/batch.js"
import { namespaceOf } from "../guard/Namespace.js"
import type { AnySchema, Failure, Key } from "../guard/Options.js"
import { type PostgresStorage, transaction } from "../sql/Transactions.js"
import type { Storage } from "../Storage.js"
import { type AnyHandler, type AnyOptions, guardMessages, keyReader } from "./guardMessages.js"
import type { Guarded, Lookup, MessageGuard, MessageOptions } from "./MessageOptions.js"

export type { Guarded }

/**
 * The queue guard in a Postgres transaction of its own: the marker, the handler's writes and its outbox messages commit
 * together, so they happen exactly once. A call to another system is not undone by a rollback: guard it with
 * `transaction: "outside"`, or send it through the outbox.
 *
 * @example
 * const onOrder = Inbox.withIdempotency((order: Envelope<Order>) => sql`INSERT ...`.pipe(Effect.asVoid), { name: "orders" })
 */
export const withIdempotency: MessageGuard<"inbox", PostgresStorage> = dual(
  2,
  (handler: AnyHandler, options: AnyOptions & { readonly name: string | null }) =>
    guardMessages(namespaceOf("inbox", options.name), handler, { ...options, transaction })
)

/**
 * Many messages in one transaction, up to 1,000 at a time. The handler gets only those not seen before, and the result
 * is each message's `Exit`, in the order given. If the handler fails, the transaction is rolled back and tried in halves,
 * until the bad message fails alone. So the handler may see a message several times, though its writes commit once.
 *
 * @example
 * const exits = yield* Inbox.batch(insertAll, { name: "orders" })(messages)
 */
export const batch = <
  M,
  A extends void | undefined,
  E,
  R,
  F extends AnySchema = never,
  P = never,
  K extends Key = never
>(
  handler: (unseen: NonEmptyReadonlyArray<M>) => Effect.Effect<A, E, R>,
  options: MessageOptions<"inbox", M, never, F, P, never, K>
): Guarded<
  Iterable<M>,
  Array<Exit.Exit<void, E | Failure<never, F, P>>>,
  never,
  R | Storage | PostgresStorage,
  Lookup<M, K>
> => {
  const namespace = namespaceOf("inbox", options.name)
  const policy = { ...(options as AnyOptions), transaction }
  // This checks the options, too.
  const { keyOf } = guardMessages(namespace, handler as AnyHandler, policy)
  const inputOf = (message: unknown): unknown => policy.fingerprint?.(message)
  const batched = { namespace, policy, keyOf: keyReader(namespace, policy), inputOf, handler: handler as AnyHandler }
  return Object.assign((messages: Iterable<M>) => guardBatch(batched, messages) as Effect.Effect<never>, { keyOf })
}
