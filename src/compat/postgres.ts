// The one door to the internals of `@effect/sql`, `@effect/sql-pg` and `pg`. Only this file imports ./postgres/.
import { type SqlClient, TransactionConnection } from "@effect/sql/SqlClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { hasProperty } from "effect/Predicate"
import * as Scope from "effect/Scope"
import { currentSavepoint, didCommit, lend, refusal, type Veto } from "./postgres/LentConnection.js"
import { isLent, lendInPlace, watchClientOf } from "./postgres/watchTransactions.js"
import { inTransaction } from "./sqlContext.js"

export { refusal }

/** A row's columns, in order. Select them as text, so that a client's name transforms and type parsers change nothing. */
export type Row = ReadonlyArray<string | null>
export type Rows = Effect.Effect<ReadonlyArray<Row>, SqlError>

/** A connection out of a client's pool. It never joins the caller's transaction. */
export interface Connection {
  readonly run: (text: string, params?: ReadonlyArray<unknown>) => Rows
  /** Sends statements in one round trip, and gives the rows of the last SELECT, whose columns need distinct names. */
  readonly runAll: (statements: ReadonlyArray<string>) => Rows
  /** Gives `false` if an earlier error had aborted the transaction. Postgres then rolls back, and reports no error. */
  readonly commit: Effect.Effect<boolean, SqlError>
  /** Lets a handler's SQL into the open transaction. */
  readonly lend: (veto: Veto) => Loan
  /** Closes the socket. Nothing else gets a silent or read-only connection out of the pool. */
  readonly hangUp: Effect.Effect<void>
  readonly giveBack: Effect.Effect<void>
}

/** A handler's use of a connection. */
export interface Loan {
  readonly provide: (context: Context.Context<never>) => Context.Context<never>
  readonly isIn: (context: Context.Context<never>) => boolean
  /** Refuses the handler's SQL from now on. Gives the reason, if there is one, why the transaction must not commit. */
  readonly end: () => string | undefined
}

/** The driver's error, however deeply it is wrapped, if its SQLSTATE starts with one of `states`. */
export const withSqlState = (error: unknown, ...states: ReadonlyArray<string>): object | undefined => {
  if (hasProperty(error, "code") && states.some((state) => String(error.code).startsWith(state))) return error
  return hasProperty(error, "cause") ? withSqlState(error.cause, ...states) : undefined
}

/** A failover can leave connections on a server that stays read-only. One that meets this error hangs up. */
export const isReadOnly = (error: SqlError): boolean => withSqlState(error, "25006") !== undefined

// `pg` gives one result for one statement, and an array for several.
const lastSelect = (results: unknown): ReadonlyArray<Row> => {
  const list = [results].flat() as Array<{ readonly command: string; readonly rows: Array<object> }>
  return list.findLast(({ command }) => command === "SELECT")?.rows.map(Object.values) ?? []
}

/** Takes a connection out of the pool. Never interrupt it: `@effect/sql-pg` would leak the connection when it comes. */
export const reserve = (sql: SqlClient): Effect.Effect<Connection, SqlError> =>
  Effect.flatMap(Scope.make(), (scope) =>
    Effect.map(Scope.extend(sql.reserve, scope), (reserved): Connection => {
      const hangUp = Effect.sync(() => void (reserved as unknown as { pg: { end: () => unknown } }).pg.end())
      const onError = (error: SqlError): Rows => (isReadOnly(error) ? Effect.zipRight(hangUp, error) : error)
      return {
        run: (text, params = []) => Effect.catchAll(reserved.executeValues(text, params) as Rows, onError),
        runAll: (statements) =>
          Effect.catchAll(Effect.map(reserved.executeRaw(statements.join(";\n"), []), lastSelect), onError),
        commit: Effect.map(reserved.executeRaw("COMMIT", []), didCommit),
        lend: (veto) => {
          const lent = lend(reserved, veto)
          return {
            provide: (context) => Context.add(context, TransactionConnection, [lent, 0]),
            isIn: (context) => Context.getOrElse(context, TransactionConnection, () => undefined)?.[0] === lent,
            end: lent.end
          }
        },
        hangUp,
        giveBack: Scope.close(scope, Exit.void)
      }
    })
  )

/** Reserves a connection for `use`. An interruption returns at once and hangs up, since a cancel needs a second one. */
export const withConnection = (sql: SqlClient, use: (connection: Connection) => Rows): Rows => {
  const useOrHangUp = (connection: Connection): Rows =>
    Effect.onInterrupt(Effect.disconnect(Effect.uninterruptible(use(connection))), () => connection.hangUp)
  return Effect.disconnect(Effect.acquireUseRelease(reserve(sql), useOrHangUp, ({ giveBack }) => giveBack))
}

/** Runs a statement in a transaction. Gives `false`, and writes nothing, once that or the caller's savepoint has ended. */
export type Write = (text: string, params: ReadonlyArray<unknown>) => Effect.Effect<boolean, SqlError>

/**
 * Writes in the transaction of `context`, if it has one. `probe` is SQL that Postgres refuses outside a transaction. It
 * is sent only where nothing has watched this one, as when it began before the Layer was built, or on another client.
 */
export const writerIn = (context: Context.Context<never>, probe: string): Write | undefined => {
  const [connection, depth] = Context.getOrElse(context, TransactionConnection, () => [])
  if (connection === undefined) return undefined
  return (text, params) => {
    const write = () =>
      isLent(connection)
        ? connection.executeIfOpen(text, params)
        : Effect.as(connection.executeValues(text, params), true)
    if (isLent(connection)) return write()
    watchClientOf(connection)
    // The rollback of a savepoint that opened unseen would pass for one that undid another fiber's work.
    if (depth === 0) lendInPlace(connection)
    return Effect.matchEffect(connection.executeRaw(probe, []), {
      onSuccess: write,
      onFailure: (error) => {
        if (!withSqlState(error, "25P01")) return error
        if (isLent(connection)) connection.markFinished()
        return Effect.succeed(false)
      }
    })
  }
}

const unsupported = (problem: string): SqlError =>
  refusal(`This @effect/sql ${problem}, so writes could be lost. Install a version in effect-idempotency's peer range`)

/** From now on, concurrent savepoints take turns in every transaction that this client begins. */
export const watchTransactions = (sql: SqlClient): Effect.Effect<void, SqlError> =>
  Effect.flatMap(Effect.scoped(Effect.uninterruptible(sql.reserve)), (connection) =>
    watchClientOf(connection) ? Effect.void : unsupported("client has connections of an unknown kind")
  )

/** Fails if the client's transactions or savepoints would go unnoticed. It opens one savepoint, on a stub connection. */
export const checkClient = (sql: SqlClient): Effect.Effect<void, SqlError> =>
  Effect.gen(function* () {
    // An application may have wrapped `withTransaction` to send SQL of its own, so the stub takes any statement.
    const stub = lend(new Proxy({} as never, { get: () => () => Effect.succeed([]) }))
    const nested = sql.withTransaction(Effect.zip(Effect.context<never>(), currentSavepoint))
    const [context, savepoint] = yield* Effect.provideService(nested, TransactionConnection, [stub, 0])
    const isKnown = inTransaction(context) && Context.unsafeGet(context, TransactionConnection)[1] === 1
    if (!isKnown) return yield* unsupported("keeps its transaction under an unknown context key")
    if (savepoint?.state !== "opened") return yield* unsupported("opens its savepoints in an unknown way")
  })
