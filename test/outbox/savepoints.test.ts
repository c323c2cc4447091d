// These also fail if `@effect/sql` changes how it sends BEGIN, savepoints or COMMIT, which the outbox relies on.
import { SqlClient, SqlResolver } from "@effect/sql"
import { PgClient } from "@effect/sql-pg"
import { Effect, Exit, Fiber, Schema } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import * as Outbox from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { describe, expect, inject, it } from "vitest"
import { client, enqueue, query, transaction, withOutbox } from "./harness.js"

const url = inject("postgresUrl")

type Step = Effect.Effect<unknown, unknown, unknown>

const inOrder = (...steps: Array<Step>) => Effect.all(steps, { discard: true })
const atOnce = (...steps: Array<Step>) => Effect.all(steps, { concurrency: "unbounded", discard: true })
const undone = (...steps: Array<Step>) => Effect.ignore(transaction(inOrder(...steps, Effect.fail("no"))))
const busy = inOrder(query("SELECT"), query("SELECT"), query("SELECT"))

/** Runs `body`, and gives how it ended and the orders and messages that were committed. */
const outcome = (body: (order: Step) => Step, tracing = true) =>
  withOutbox(url, (table) =>
    Effect.gen(function* () {
      yield* query(`CREATE TABLE ${table}_orders ()`)
      const order = query(`INSERT INTO ${table}_orders DEFAULT VALUES`)
      const exit = yield* Effect.exit(Effect.withTracerEnabled(body(order), tracing))
      const messages = yield* query(`SELECT head ->> 'id' AS id FROM ${table} ORDER BY 1`)
      return {
        ended: Exit.isSuccess(exit) ? "committed" : String(exit.cause),
        orders: (yield* query(`TABLE ${table}_orders`)).length,
        messages: messages.map(({ id }) => id)
      }
    })
  )

describe.each([true, false])("in a plain transaction, with tracing %s", (tracing) => {
  it.each<[string, (order: Step) => Step]>([
    ["beside a nested one that fails", (order) => inOrder(order, atOnce(enqueue("m"), undone(busy)))],
    ["beside a nested one that began first", (order) => inOrder(order, atOnce(undone(busy), enqueue("m")))],
    ["after an order that was written beside one", (order) => inOrder(atOnce(undone(busy), order), enqueue("m"))],
    ["in a nested one beside another", (order) => atOnce(transaction(inOrder(order, enqueue("m"))), undone(busy))],
    [
      "and that of a nested one that fails does not",
      (order) => atOnce(undone(enqueue("undone"), busy, busy), inOrder(busy, transaction(inOrder(order, enqueue("m")))))
    ]
  ])("a message commits with its order %s", async (_, body) => {
    const result = await outcome((order) => transaction(body(order)), tracing)
    expect(result).toEqual({ ended: "committed", orders: 1, messages: ["m"] })
  })

  it("a nested one that waits for an enqueue beside it, and then fails, fails the transaction by name", async () => {
    const [opened, enqueued] = [Effect.unsafeMakeLatch(), Effect.unsafeMakeLatch()]
    const both = atOnce(undone(opened.open, enqueued.await), inOrder(opened.await, enqueue("m"), enqueued.open))
    const result = await outcome((order) => transaction(inOrder(order, both)), tracing)
    expect(result).toEqual({ ended: expect.stringContaining("from outside its savepoint"), orders: 0, messages: [] })
  })
})

describe("a fiber that outlived a nested transaction cannot enqueue", () => {
  const late = Effect.gen(function* () {
    const go = Effect.unsafeMakeLatch()
    const forked = Effect.flatMap(Effect.forkDaemon(go.whenOpen(enqueue("late"))), Effect.fail)
    const fiber = (yield* Effect.flip(transaction(forked))) as Fiber.Fiber<unknown, unknown>
    yield* go.open
    expect(yield* Fiber.await(fiber)).toMatchObject({ cause: { error: { _tag: "NoTransaction" } } })
  })

  it("in a plain transaction", async () => {
    expect(await outcome(() => transaction(late), false)).toMatchObject({ ended: "committed", messages: [] })
  })

  it("in an inbox handler", async () => {
    const handled = Inbox.withIdempotency(() => late, { name: "late" })({ id: "m" })
    const storage = PostgresStorage.layer({ table: "outlived_savepoint_inbox" })
    expect(await outcome(() => Effect.provide(handled, storage), false)).toMatchObject({
      ended: "committed",
      messages: []
    })
  })
})

describe("a transaction that the Layer did not see begin", () => {
  const onAnotherClient = (step: Step) => Effect.provide(step, client(url))

  it("keeps a message beside a nested one that opens later", async () => {
    const body = inOrder(enqueue("a"), atOnce(undone(busy), enqueue("b")))
    expect(await outcome(() => onAnotherClient(transaction(body)))).toMatchObject({ messages: ["a", "b"] })
  })

  it("undoes the message of a nested one that fails, and commits", async () => {
    const result = await outcome((order) => onAnotherClient(transaction(inOrder(order, undone(enqueue("undone"))))))
    expect(result).toEqual({ ended: "committed", orders: 1, messages: [] })
  })

  it("refuses a fiber that outlived it", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const go = Effect.unsafeMakeLatch()
        const fiber = yield* transaction(Effect.forkDaemon(go.whenOpen(enqueue("late"))))
        yield* go.open
        expect(yield* Effect.flip(Fiber.join(fiber))).toBeInstanceOf(Outbox.NoTransaction)
      }).pipe(onAnotherClient)
    ))

  it("refuses that fiber again when it retries", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const go = Effect.unsafeMakeLatch()
        const fiber = yield* transaction(Effect.forkDaemon(go.whenOpen(Effect.retry(enqueue("late"), { times: 1 }))))
        yield* go.open
        expect(yield* Effect.flip(Fiber.join(fiber))).toBeInstanceOf(Outbox.NoTransaction)
      }).pipe(onAnotherClient)
    ))
})

describe("the application's own SQL", () => {
  it("still runs in a fiber that outlived its transaction", async () => {
    const go = Effect.unsafeMakeLatch()
    const result = await outcome((order) =>
      Effect.flatMap(transaction(Effect.forkDaemon(go.whenOpen(order))), (fiber) => inOrder(go.open, Fiber.join(fiber)))
    )
    expect(result).toMatchObject({ ended: "committed", orders: 1 })
  })

  it("keeps a batched request in the nested transaction that made it", async () => {
    const result = await outcome((order) =>
      Effect.gen(function* () {
        const sql = yield* PgClient.PgClient
        const execute = () => Effect.provideService(order, PgClient.PgClient, sql) as Effect.Effect<Array<unknown>>
        const orders = yield* SqlResolver.void("order", { Request: Schema.Number, execute })
        const nested = [undone(orders.execute(1)), transaction(inOrder(orders.execute(2), orders.execute(3)))]
        yield* transaction(Effect.all(nested, { batching: true }))
      })
    )
    expect(result).toMatchObject({ ended: "committed", orders: 2 })
  })

  it("does not pass for committed when a nested transaction could not open", async () => {
    const aborted = inOrder(transaction(enqueue("m")), Effect.ignore(query("SELECT 1 / 0")), undone())
    const result = await outcome((order) => transaction(inOrder(order, aborted)))
    expect(result).toEqual({ ended: expect.stringContaining("an SQL error aborted it"), orders: 0, messages: [] })
  })

  it("can begin several transactions on one reserved connection", async () => {
    const twice = Effect.gen(function* () {
      const connection = yield* (yield* PgClient.PgClient).reserve
      for (const id of ["a", "b"]) {
        yield* connection.executeUnprepared("BEGIN", [], undefined)
        yield* Effect.provideService(enqueue(id), SqlClient.TransactionConnection, [connection, 0])
        yield* connection.executeUnprepared("COMMIT", [], undefined)
      }
    })
    expect(await outcome(() => twice)).toMatchObject({ ended: "committed", messages: ["a", "b"] })
  })
})
