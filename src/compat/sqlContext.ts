import * as Context from "effect/Context"

// By the tag's key, so that the guard need not load `@effect/sql`. The SQL Layers check it at start, in `checkClient`.
const connectionKey = "@effect/sql/SqlClient/TransactionConnection"

/** Whether `@effect/sql` has a transaction open here. */
export const inTransaction = (context: Context.Context<never>): boolean => context.unsafeMap.has(connectionKey)

/** The transaction that `@effect/sql` has open here, if any, to compare with another. */
export const transactionIn = (context: Context.Context<never>): unknown => context.unsafeMap.get(connectionKey)

/** For work that outlives, or must not join, the transaction that it was started in. */
export const withoutTransaction = <R>(context: Context.Context<R>): Context.Context<R> =>
  Context.unsafeMake(new Map([...context.unsafeMap].filter(([key]) => key !== connectionKey)))
