import * as Context from "effect/Context"

// By the tag's key, so that the guard need not load `@effect/sql`. The SQL Layers check it at start, in `checkClient`.
const connectionKey = "@effect/sql/SqlClient/TransactionConnection"

/** Whether `@effect/sql` has a transaction open here. */
export const inTransaction = (context: Context.Context<never>): boolean => context.unsafeMap.has(connectionKey)

/** For work that outlives, or must not join, the transaction that it was started in. */
export const withoutTransaction = <R>(context: Context.Context<R>): Context.Context<R> =>
  Context.unsafeMake(new Map([...context.unsafeMap].filter(([key]) => key !== connectionKey)))
