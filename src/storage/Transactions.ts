import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type { Claim, Confirm, Reply } from "./Backend.js"
import type { Holds } from "./Holds.js"

/** An open transaction that has tried to claim some keys. It ends with `commit` or `rollback`, whichever way they go. */
export interface Session {
  readonly _tag: "Session"
  readonly replies: ReadonlyArray<Reply>
  /** Makes the handler's SQL join the transaction. */
  readonly provide: (context: Context.Context<never>) => Context.Context<never>
  readonly commit: (confirms: ReadonlyArray<Confirm>, undoWrites: boolean) => Effect.Effect<void, unknown>
  readonly rollback: Effect.Effect<void, unknown>
}

/** A store that can keep markers in the handler's own transaction. */
export interface Transactions {
  readonly holds: Holds
  /** With `undoable`, the handler's writes can later be undone while the claims stay. */
  readonly begin: (claims: ReadonlyArray<Claim>, undoable: boolean) => Effect.Effect<Session, unknown>
}

/** Required by the inbox and by `transaction: PostgresStorage.transaction`. Only `PostgresStorage.layer` provides it. */
export class PostgresStorage extends Context.Tag("effect-idempotency/PostgresStorage")<
  PostgresStorage,
  Transactions
>() {}

/** The type of `PostgresStorage.transaction`. */
export interface OwnTransaction {
  readonly _tag: "OwnTransaction"
}

/**
 * The guard opens a transaction and runs the handler in it: marker, result and the handler's writes commit together.
 * It does not nest in another transaction.
 *
 * @example
 * insertOrder(order).pipe(withIdempotency({ name: "order", key: order.id, transaction: PostgresStorage.transaction }))
 */
export const transaction: OwnTransaction = { _tag: "OwnTransaction" }

/** Whether `@effect/sql` has a transaction open here. Read by the tag's key, so that the guard need not load SQL. */
export const inTransaction = (context: Context.Context<never>): boolean =>
  context.unsafeMap.has("@effect/sql/SqlClient/TransactionConnection")
