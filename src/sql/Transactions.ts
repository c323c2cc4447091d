import * as Context from "effect/Context"
import type * as Storage from "../Storage.js"

/** Required by the inbox and by `transaction: PostgresStorage.transaction`. Only `PostgresStorage.layer` provides it. */
export class PostgresStorage extends Context.Tag("effect-idempotency/PostgresStorage")<
  PostgresStorage,
  Storage.Service
>() {}

/** The type of `PostgresStorage.transaction`. */
export type OwnTransaction = Storage.OwnTransaction<PostgresStorage>

/**
 * The guard opens a transaction and runs the handler in it: marker, result and the handler's writes commit together.
 * It does not nest in another transaction.
 *
 * @example
 * insertOrder(order).pipe(withIdempotency({ name: "order", key: order.id, transaction: PostgresStorage.transaction }))
 */
export const transaction: OwnTransaction = { _tag: "OwnTransaction", store: PostgresStorage }
