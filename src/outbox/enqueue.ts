import { TransactionConnection } from "@effect/sql/SqlClient"
import { SqlError } from "@effect/sql/SqlError"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import type * as Schema from "effect/Schema"
import type * as Tracer from "effect/Tracer"
import type { Envelope } from "../Envelope.js"
import { type Message, prepare } from "./encode.js"
import { type InvalidMessage, NoTransaction } from "./errors.js"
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

/**
 * A fiber forked in a transaction keeps its connection afterwards, when the pool may have lent it to another
 * transaction. Postgres cannot tell the two apart, but the span of `withTransaction` has ended.
 */
const transactionEnded = (span: Tracer.AnySpan | undefined, depth: number): boolean => {
  if (span?._tag !== "Span" || depth < 0) return false
  const isTransaction = span.name === "sql.transaction"
  // With tracing off, a span is born ended.
  if (isTransaction && span.status._tag === "Ended" && span.spanId !== "noop") return true
  return transactionEnded(Option.getOrUndefined(span.parent), isTransaction ? depth - 1 : depth)
}

const transactionIds = new WeakMap<object, unknown>()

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
    const span = Option.getOrUndefined(yield* Effect.optionFromOptional(Effect.currentParentSpan))
    const [connection, depth] = transaction
    // Naming the transaction keeps a write that races its end from landing after it.
    const write = `SELECT ${outbox.table.sibling("enqueue")}($1) WHERE pg_current_xact_id()::text = $2`
    for (const chunk of chunks) {
      if (!transactionIds.has(transaction)) {
        const rows = yield* connection.executeValues("SELECT pg_current_xact_id()::text", [])
        transactionIds.set(transaction, rows[0]?.[0])
      }
      if (transactionEnded(span, depth)) return yield* escaped()
      const written = yield* connection.executeValues(write, [chunk, transactionIds.get(transaction)])
      if (written.length === 0) return yield* escaped()
    }
    for (const wake of outbox.relays) wake()
    return shapedLike(input, envelopes)
  })
}

/** One SQL statement, in both of the forms that drivers take. */
export interface Statement {
  /** The SQL, with `$1` for a value. */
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

// Libraries wrap the driver's error in their own.
const hasSqlState = (error: unknown, state: string): boolean =>
  (Predicate.hasProperty(error, "code") && error.code === state) ||
  (Predicate.hasProperty(error, "cause") && hasSqlState(error.cause, state))

const toEnqueueError = (cause: unknown): NoTransaction | SqlError =>
  hasSqlState(cause, "25P01")
    ? new NoTransaction({ message: "Outbox.enqueueWith needs a transaction: run its statements on an open one" })
    : new SqlError({ cause, message: "Failed to enqueue" })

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
    const statements = [
      // Postgres refuses this outside a transaction, and the insert takes the same lock anyway.
      statementOf([`LOCK TABLE ${settings.table.name} IN ROW EXCLUSIVE MODE`]),
      // As text, because some drivers cannot read a void column.
      ...chunks.map((chunk) => statementOf([`SELECT ${settings.table.sibling("enqueue")}(`, ")::text"], chunk))
    ]
    for (const statement of statements) {
      yield* Effect.tryPromise({ try: () => execute(statement), catch: toEnqueueError })
    }
    return shapedLike(input, envelopes)
  })
}
