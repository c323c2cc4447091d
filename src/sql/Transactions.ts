import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type { Claim, Reply } from "../core/Backend.js"
import type { ConnectionQueue } from "../engine/ConnectionQueue.js"
import type { Holds } from "../engine/Engine.js"
import type { Replays } from "../engine/Replays.js"

/** An open transaction that has tried to claim some keys. It ends with `commit` or `rollback`, whichever way they go. */
export interface Session {
  readonly _tag: "Session"
  /** Locks that it could not pin on particular keys turned all its claims away, and it can run nothing more. */
  readonly aborted: boolean
  readonly replies: ReadonlyArray<Reply>
  /** Makes the handler's SQL join the transaction. */
  readonly provide: (context: Context.Context<never>) => Context.Context<never>
  readonly isIn: (context: Context.Context<never>) => boolean
  readonly commit: (
    keys: ReadonlyArray<string>,
    ending: { readonly outcome: string; readonly retention: number; readonly undoWrites: boolean }
  ) => Effect.Effect<void, unknown>
  readonly rollback: Effect.Effect<void, unknown>
}

/** A connection out of the pool. Use exactly one of the two. */
export interface Reserved {
  /**
   * With `undoable`, the handler's writes can later be undone while the claims stay. An opening that takes many
   * statements reports its progress.
   */
  readonly begin: (
    claims: ReadonlyArray<Claim>,
    undoable: boolean,
    onProgress: () => void
  ) => Effect.Effect<Session, unknown>
  readonly giveBack: Effect.Effect<void>
}

/** A store that can keep markers in the handler's own transaction. */
export interface Transactions {
  readonly holds: Holds
  readonly queue: ConnectionQueue
  readonly replays: Replays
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
