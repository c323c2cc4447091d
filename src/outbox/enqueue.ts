import { SqlError } from "@effect/sql/SqlError"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { withSqlState, writerIn } from "../compat/postgres.js"
import type { Envelope } from "../Envelope.js"
import type { Table } from "../sql/Table.js"
import { type InvalidMessage, type Message, prepare } from "./encode.js"
import { type EnqueueOptions, Outbox, settingsOf } from "./service.js"

/** There is no open transaction to enqueue in. Nothing was enqueued. */
export class NoTransaction extends Schema.TaggedError<NoTransaction>()("NoTransaction", {
  message: Schema.String
}) {}

/** How enqueueing can fail. */
export type EnqueueError = InvalidMessage | NoTransaction | SqlError

const outside = "Outbox.enqueue needs a transaction: call it in sql.withTransaction or in an inbox handler"
const outlived =
  "Outbox.enqueue ran in a fiber that outlived its transaction: join the fiber before the transaction ends"

/** Postgres refuses this outside a transaction, and the insert takes the same lock anyway. */
const requireTransaction = (table: Table): string => `LOCK TABLE ${table.name} IN ROW EXCLUSIVE MODE`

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
  input: Message<A> | ReadonlyArray<Message<A>>
): Effect.Effect<unknown, EnqueueError, Outbox | R> {
  return Effect.gen(function* () {
    const outbox = yield* Outbox
    const write = writerIn(yield* Effect.context<never>(), requireTransaction(outbox.table))
    if (write === undefined) return yield* new NoTransaction({ message: outside })
    const { chunks, envelopes } = yield* prepare(schema, Arr.ensure(input), outbox)
    const add = `SELECT ${outbox.table.sibling("add")}($1, ${outbox.lane})`
    for (const chunk of chunks)
      if (!(yield* write(add, [chunk]))) return yield* new NoTransaction({ message: outlived })
    for (const wake of outbox.relays) wake()
    return Array.isArray(input) ? envelopes : envelopes[0]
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
  if (withSqlState(cause, "42P01", "42883")) {
    const message =
      "The outbox's tables are missing or out of date: start Outbox.layer, or run the SQL of migrationSql()"
    return new SqlError({ cause, message })
  }
  // A refusal of our own function, or a missing privilege. Other errors may quote the payload.
  const refusal = withSqlState(cause, "P0001", "42501")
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
  input: Message<A> | ReadonlyArray<Message<A>>,
  options: EnqueueOptions
): Effect.Effect<unknown, EnqueueError, R> {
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
    return Array.isArray(input) ? envelopes : envelopes[0]
  })
}
