import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { hasProperty } from "effect/Predicate"
import { LentConnection } from "../sql/LentConnection.js"

/** A transaction's connection that knows whether that transaction is still open. */
export type Lent = Connection & Pick<LentConnection, "executeIfOpen">

/** By shape, since another installed copy of this package may have lent it. */
export const isLent = (connection: Connection): connection is Lent => hasProperty(connection, "executeIfOpen")

const watched = Symbol.for("effect-idempotency/watchedTransactions")

/** Whether `@effect/sql-pg` reserved this connection. It makes a new one, of a class of the client's own, each time. */
const isReserved = (connection: Connection): connection is Connection & { readonly pg: object } =>
  hasProperty(connection, "pg") && connection.pg !== undefined

/** Sends the rest of a `sql.withTransaction` through a `LentConnection`, as the guard's own transactions are. */
export const lend = (connection: Connection): void => {
  if (!isReserved(connection)) return
  const bare: Connection = Object.assign(Object.create(Object.getPrototypeOf(connection)), { pg: connection.pg })
  const lent = new LentConnection(bare)
  const methods: Lent = {
    execute: lent.execute.bind(lent),
    executeRaw: lent.executeRaw.bind(lent),
    executeValues: lent.executeValues.bind(lent),
    executeStream: lent.executeStream.bind(lent),
    executeIfOpen: lent.executeIfOpen.bind(lent),
    executeUnprepared: (text, ...rest): Effect.Effect<ReadonlyArray<unknown>, SqlError> => {
      if (text === "COMMIT" || text === "ROLLBACK") return Effect.as(lent.finish(text), [])
      if (text === "BEGIN") lend(connection)
      return lent.executeUnprepared(text, ...rest)
    }
  }
  Object.assign(connection, methods)
}

/**
 * Lends every transaction that this connection's client begins from now on. A savepoint that rolls back undoes what
 * other fibers wrote meanwhile, be it a message or the row that it announces. By the time of an enqueue that savepoint
 * may be open already, so a transaction has to be watched from its BEGIN.
 */
export const lendFromBegin = (connection: Connection): void => {
  if (!isReserved(connection) || watched in connection) return
  const shared: Connection = Object.getPrototypeOf(connection)
  const send = shared.executeUnprepared
  Object.assign(shared, {
    [watched]: true,
    executeUnprepared(this: Connection, ...args: Parameters<typeof send>) {
      if (args[0] === "BEGIN") lend(this)
      return send.apply(this, args)
    }
  })
}
