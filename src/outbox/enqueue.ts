import { TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import type * as Schema from "effect/Schema"
import type { Envelope } from "../Envelope.js"
import type { Table } from "../sql/migrate.js"
import { type Message, prepare } from "./encode.js"
import { type InvalidMessage, NoTransaction } from "./errors.js"
import { isLent, lend, lendFromBegin } from "./lend.js"
import { type EnqueueOptions, Outbox, settingsOf } from "./service.js"

/** How enqueueing can fail. */
export type EnqueueError = InvalidMessage | NoTransaction | SqlError

type OneOrMany<A> = A | ReadonlyArray<A>

const shapedLike = <A>(input: unknown, list: ReadonlyArray<A>): OneOrMany<A> =>
  Array.isArray(input) ? list : Arr.unsafeGet(list, 0)

const escaped = (): NoTransaction =>
  new NoTransaction({
    message: "Outbox.enqueue ran in a fiber that outlived its transaction: join the fiber before the transaction ends"
  })

// Libraries wrap the driver's error in their own.
const withSqlState = (error: unknown, state: string): object | undefined => {
  if (Predicate.hasProperty(error, "code") && error.code === state) return error
  return Predicate.hasProperty(error, "cause") ? withSqlState(error.cause, state) : undefined
}

/** Postgres refuses this outside a transaction, and the insert takes the same lock anyway. */
const requireTransaction = (table: Table): string => `LOCK TABLE ${table.name} IN ROW EXCLUSIVE MODE`

/** Takes on a transaction that began before the Layer was built, or on another client. */
const adopt = (connection: Connection, depth: number, table: Table): Effect.Effect<void, NoTransaction | SqlError> => {
  lendFromBegin(connection)
  // The rollback of a savepoint that opened unseen would pass for one that undid another fiber's work.
  if (depth === 0) lend(connection)
  return connection.executeRaw(requireTransaction(table), []).pipe(
    Effect.mapError((error) => (withSqlState(error, "25P01") ? escaped() : error)),
    Effect.asVoid
  )
}

/**
 * Stores one message, or a list, in the current transaction: they are published if and only if it commits. Gives
 * back their envelopes. Fails with `NoTransaction` outside one.
 *
 * @example
 * sql.withTransaction(
 *   Effect.zipRight(insertOrder(order), Outbox.enqueue(Order, { topic: "orders", orderingKey: order.id, payload: order }))
 * )
 */
export function enqueue<A, I, R>(
  schema: Schema.Schema<A, I, R>,
  messages: ReadonlyArray<Message<NoInfer<A>>>
): Effect.Effect<ReadonlyArray<Envelope<A>>, EnqueueError, Outbox | R>
export function enqueue<A, I, R>(
  schema: Schema.Schema<A, I, R>,
  message: Message<NoInfer<A>>
): Effect.Effect<Envelope<A>, EnqueueError, Outbox | R>
export function enqueue<A, I, R>(
  schema: Schema.Schema<A, I, R>,
  input: OneOrMany<Message<A>>
): Effect.Effect<OneOrMany<Envelope<A>>, EnqueueError, Outbox | R> {
  return Effect.gen(function* () {
    const outbox = yield* Outbox
    const transaction = Option.getOrUndefined(yield* Effect.serviceOption(TransactionConnection))
    if (transaction === undefined) {
      return yield* new NoTransaction({
        message: "Outbox.enqueue needs a transaction: call it in sql.withTransaction or in an inbox handler"
      })
    }
    const { chunks, envelopes } = yield* prepare(schema, Arr.ensure(input), outbox)
    const [connection, depth] = transaction
    if (!isLent(connection)) yield* adopt(connection, depth, outbox.table)
    const write = `SELECT ${outbox.table.sibling("add")}($1, ${outbox.lane})`
    for (const chunk of chunks) {
      if (!isLent(connection)) yield* connection.executeValues(write, [chunk])
      else if (!(yield* connection.executeIfOpen(write, [chunk]))) return yield* escaped()
    }
    for (const wake of outbox.relays) wake()
    return shapedLike(input, envelopes)
  })
}

/** One SQL statement, in both of the forms that drivers take. */
export interface Statement {
  /** The SQL, with `$1` and `$2` for its values. */
  readonly text: string
  /** The same SQL cut at each value, as a template tag receives it. */
  readonly strings: TemplateStringsArray
  /** The parameters. */
  readonly values: Array<string>
}

/** Runs a statement in your transaction, and rejects if Postgres does. The result is ignored. */
export type Execute = (statement: Statement) => PromiseLike<unknown>

const statementOf = (parts: ReadonlyArray<string>, ...values: Array<string>): Statement => ({
  text: parts.reduce((text, part, place) => `${text}$${place}${part}`),
  strings: Object.assign([...parts], { raw: parts }),
  values
})

const toEnqueueError = (cause: unknown): NoTransaction | SqlError => {
  if (withSqlState(cause, "25P01")) {
    return new NoTransaction({ message: "Outbox.enqueueWith needs a transaction: run its statements on an open one" })
  }
  if (withSqlState(cause, "42P01") ?? withSqlState(cause, "42883")) {
    const message =
      "The outbox's tables are missing or out of date: start Outbox.layer, or run the SQL of migrationSql()"
    return new SqlError({ cause, message })
  }
  // A refusal of our own function, or a missing privilege. Other errors may quote the payload.
  const refusal = withSqlState(cause, "P0001") ?? withSqlState(cause, "42501")
  return new SqlError({ cause, message: `Failed to enqueue${refusal instanceof Error ? `: ${refusal.message}` : ""}` })
}

/**
 * `enqueue` for a transaction that Effect does not own. It needs no Layer, so the tables must exist already, and
 * `options` should match those of `Outbox.layer`.
 *
 * @example
 * await db.transaction(async (tx) => {
 *   const execute: Outbox.Execute = ({ strings, values }) => tx.execute(sql(strings, ...values))
 *   await Effect.runPromise(Outbox.enqueueWith(execute, Order, { topic: "orders", payload: order }, { source: "shop" }))
 * })
 */
export function enqueueWith<A, I, R>(
  execute: Execute,
  schema: Schema.Schema<A, I, R>,
  messages: ReadonlyArray<Message<NoInfer<A>>>,
  options: EnqueueOptions
): Effect.Effect<ReadonlyArray<Envelope<A>>, EnqueueError, R>
export function enqueueWith<A, I, R>(
  execute: Execute,
  schema: Schema.Schema<A, I, R>,
  message: Message<NoInfer<A>>,
  options: EnqueueOptions
): Effect.Effect<Envelope<A>, EnqueueError, R>
export function enqueueWith<A, I, R>(
  execute: Execute,
  schema: Schema.Schema<A, I, R>,
  input: OneOrMany<Message<A>>,
  options: EnqueueOptions
): Effect.Effect<OneOrMany<Envelope<A>>, EnqueueError, R> {
  return Effect.gen(function* () {
    const settings = settingsOf(options)
    const { chunks, envelopes } = yield* prepare(schema, Arr.ensure(input), settings)
    const { source = "", table } = settings
    const firstSchema = table.schema === undefined ? "current_schema()" : "NULL"
    // As text, because some drivers cannot read a void column.
    const add = [`SELECT ${table.sibling("add")}(`, `, ${table.sibling("lane_of")}(`, `, ${firstSchema}))::text`]
    const statements = [
      statementOf([requireTransaction(table)]),
      ...chunks.map((chunk) => statementOf(add, chunk, source))
    ]
    for (const statement of statements) {
      yield* Effect.tryPromise({ try: () => execute(statement), catch: toEnqueueError })
    }
    return shapedLike(input, envelopes)
  })
}
