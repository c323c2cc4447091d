import type { Connection } from "@effect/sql/SqlConnection"
import * as Effect from "effect/Effect"
import { hasProperty } from "effect/Predicate"
import { lend, type LentConnection } from "./LentConnection.js"

/** By shape, since another installed copy of this package may have lent it. */
export const isLent = (connection: Connection): connection is LentConnection => hasProperty(connection, "executeIfOpen")

const watched = Symbol.for("effect-idempotency/watchedTransactions")

/** Whether `@effect/sql-pg` reserved this connection. It makes a new one, of a class of the client's own, each time. */
const isReserved = (connection: Connection): connection is Connection & { readonly pg: object } =>
  hasProperty(connection, "pg") && connection.pg !== undefined

/** Sends the rest of a `sql.withTransaction` through a `LentConnection`, as the guard's own transactions are. */
export const lendInPlace = (connection: Connection): void => {
  if (!isReserved(connection)) return
  const lent = lend(Object.assign(Object.create(Object.getPrototypeOf(connection)), { pg: connection.pg }))
  const executeUnprepared: Connection["executeUnprepared"] = (text, ...rest) => {
    if (text === "COMMIT" || text === "ROLLBACK") return Effect.as(lent.finish(text), [])
    if (text === "BEGIN") lendInPlace(connection)
    return lent.executeUnprepared(text, ...rest)
  }
  Object.assign(connection, lent, { executeUnprepared })
}

/**
 * Lends every transaction that this connection's client begins from now on. A savepoint that rolls back undoes what
 * other fibers wrote meanwhile, be it a message or the row that it announces. By the time of an enqueue that savepoint
 * may be open already, so a transaction has to be watched from its BEGIN. Gives whether the client is watched.
 */
export const watchClientOf = (connection: Connection): boolean => {
  if (!isReserved(connection) || watched in connection) return watched in connection
  const shared: Connection = Object.getPrototypeOf(connection)
  const send = shared.executeUnprepared
  Object.assign(shared, {
    [watched]: true,
    executeUnprepared(this: Connection, ...args: Parameters<typeof send>) {
      if (args[0] === "BEGIN") lendInPlace(this)
      return send.apply(this, args)
    }
  })
  return true
}
