// What src/compat/postgres.ts and sqlContext.ts assume about `@effect/sql`, `@effect/sql-pg` and `pg`.
import { SqlClient } from "@effect/sql"
import { PgClient } from "@effect/sql-pg"
import { describe, expect } from "@effect/vitest"
import { Context, Effect, Fiber, Layer, Request, RequestResolver, Schema, Scope } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { reserve, withConnection, withSqlState } from "../../src/compat/postgres.js"
import { currentSavepoint, lend } from "../../src/compat/postgres/LentConnection.js"
import { unbatched } from "../../src/compat/postgres/unbatched.js"
import { isLent, watchClientOf } from "../../src/compat/postgres/watchTransactions.js"
import { inTransaction, withoutTransaction } from "../../src/compat/sqlContext.js"
import { session } from "../support/postgres.js"
import { eventually, live, start } from "../support/scenario.js"
import { pgClient, unique } from "../support/storages.js"

const poolOfOne = Effect.map(start(pgClient({ maxConnections: 1 })), ({ context }) =>
  Context.get(context, PgClient.PgClient)
)
const reserved = Effect.acquireRelease(Effect.flatMap(poolOfOne, reserve), ({ giveBack }) => giveBack)
const backendPid = "SELECT pg_backend_pid()::text"

describe("@effect/sql", () => {
  live("keeps its transaction under the context key that the guard looks for", function* () {
    const context = yield* (yield* poolOfOne).withTransaction(Effect.context<never>())
    expect(inTransaction(context), "the key of TransactionConnection has changed").toBe(true)
    expect(Context.getOption(withoutTransaction(context), SqlClient.TransactionConnection)._tag).toBe("None")
  })

  live("keeps a transaction as its connection and its depth", function* () {
    const sql = yield* poolOfOne
    const current = Effect.serviceOptional(SqlClient.TransactionConnection)
    const [outer, inner] = yield* sql.withTransaction(Effect.zip(current, sql.withTransaction(current)))
    expect([outer[1], inner[1], inner[0] === outer[0]], "TransactionConnection's value has changed").toEqual([
      0,
      1,
      true
    ])
  })

  live("sends its transaction's commands through executeUnprepared, in known words", function* () {
    const [sql, sent] = [yield* poolOfOne, [] as Array<string>]
    const shared = Object.getPrototypeOf(yield* Effect.scoped(sql.reserve))
    const send = shared.executeUnprepared
    shared.executeUnprepared = function (text: string, ...rest: Array<unknown>) {
      sent.push(text)
      return send.call(this, text, ...rest)
    }
    const undone = Effect.ignore(sql.withTransaction(Effect.fail("no")))
    yield* Effect.zipRight(sql.withTransaction(undone), undone)
    expect(sent, "withTransaction's commands have changed").toEqual([
      "BEGIN",
      "SAVEPOINT effect_sql_1",
      "ROLLBACK TO SAVEPOINT effect_sql_1",
      "COMMIT",
      "BEGIN",
      "ROLLBACK"
    ])
  })

  live("pipes a savepoint's body and rollback onto its SAVEPOINT statement", function* () {
    const sql = yield* poolOfOne
    const connection = yield* sql.reserve
    const lent = lend(connection)
    yield* connection.executeRaw("BEGIN", [])
    const failing = sql.withTransaction(Effect.flatMap(currentSavepoint, Effect.fail))
    const seen = yield* Effect.provideService(Effect.flip(failing), SqlClient.TransactionConnection, [lent, 0])
    expect(seen, "withTransaction no longer pipes its body").toMatchObject({ state: "opened" })
    expect(lent.end(), "withTransaction no longer pipes its rollback").toBeUndefined()
  })
})

describe("@effect/sql-pg", () => {
  live("makes a connection object for each transaction, of a class that only its client has", function* () {
    const [watched, other] = [yield* poolOfOne, yield* poolOfOne]
    watchClientOf(yield* Effect.scoped(watched.reserve))
    const connectionOf = (sql: PgClient.PgClient) =>
      sql.withTransaction(Effect.map(Effect.serviceOptional(SqlClient.TransactionConnection), ([each]) => each))
    const connections = yield* Effect.forEach([watched, watched, other], connectionOf)
    expect(connections.map(isLent), "the class of a client's connections has changed").toEqual([true, true, false])
    expect(new Set(connections).size, "transactions now share a connection object").toBe(3)
  })

  live("runs several statements in one string, and gives pg's result for each", function* () {
    const { runAll } = yield* reserved
    const several = yield* runAll(["BEGIN", "SELECT 'a'", "SELECT 'b' AS z, 'c' AS y", "ROLLBACK"])
    const results = [several, yield* runAll(["SELECT 'd'"]), yield* runAll(["BEGIN"])]
    expect(results, "the shape of raw results has changed").toEqual([[["b", "c"]], [["d"]], []])
  })

  live("shows a COMMIT that rolled back in its result", function* () {
    const { commit, run } = yield* reserved
    const after = (text: string) => Effect.zipRight(Effect.ignore(Effect.zipRight(run("BEGIN"), run(text))), commit)
    const committed = [yield* after("SELECT 1"), yield* after("SELECT 1 / 0")]
    expect(committed, "the command tag of a raw result has moved").toEqual([true, false])
  })

  live("keeps SQLSTATE in the `code` of an error's cause", function* () {
    const error = yield* Effect.flip((yield* reserved).run("SELECT 1 / 0"))
    expect(withSqlState(error, "22012"), "SQLSTATE has moved").toMatchObject({ message: "division by zero" })
    expect(withSqlState(error, "23", "22013")).toBeUndefined()
  })

  live("drops a connection from its pool once the pg client under it has ended", function* () {
    const sql = yield* poolOfOne
    const pid = withConnection(sql, ({ run }) => run(backendPid))
    const [first, again] = [yield* pid, yield* pid]
    yield* withConnection(sql, ({ hangUp }) => Effect.as(hangUp, []))
    expect(again).toEqual(first)
    expect(yield* pid, "hanging up no longer replaces a connection").not.toEqual(first)
  })
})

describe("an interrupted withConnection", () => {
  live("sends nothing, and leaks nothing, if it was waiting for the pool", function* () {
    const sql = yield* poolOfOne
    const taken = yield* reserve(sql)
    let uses = 0
    const counted = withConnection(sql, () => Effect.sync(() => (uses++, [])))
    yield* Effect.timeoutOption(counted, "20 millis")
    yield* Effect.zipRight(taken.giveBack, counted)
    expect(uses).toBe(1)
  })

  live("frees its place in the pool while its statement still runs", function* () {
    const [sql, admin, text] = [yield* poolOfOne, yield* session, `SELECT pg_advisory_lock(${process.pid})`]
    yield* admin(text)
    const blocked = yield* Effect.fork(withConnection(sql, ({ run }) => run(text)))
    yield* eventually(
      admin(`SELECT FROM pg_locks WHERE objid = ${process.pid} AND NOT granted`),
      (rows) => rows.length > 0
    )
    yield* Fiber.interrupt(blocked)
    expect(yield* withConnection(sql, ({ run }) => run("SELECT 'free'"))).toEqual([["free"]])
  })
})

live("Effect shows in a fiber's `_steps` that a batch of requests is being collected", function* () {
  const batches: Array<number> = []
  const resolver = RequestResolver.fromFunctionBatched((requests: Array<Request.Request<void>>) => {
    batches.push(requests.length)
    return requests.map(() => undefined)
  })
  const request = Effect.suspend(() => Effect.request(Request.of<Request.Request<void>>()({}), resolver))
  yield* Effect.all([request, request], { batching: true })
  yield* Effect.all([unbatched(request), unbatched(request)], { batching: true })
  expect(batches, "`_steps`, or the fields of a blocked step, have changed").toEqual([2, 1, 1])
})

describe.each([
  ["PostgresStorage.layer", () => PostgresStorage.layer({ table: unique() })],
  ["Outbox.layer", () => Outbox.layer({ source: "shop", table: unique() })]
])("%s refuses to start on a client that", (_, layer) => {
  const refusalOf = (transactionTag: typeof SqlClient.TransactionConnection, savepoint: string) =>
    Effect.gen(function* () {
      const sql = yield* poolOfOne
      const command = (text: string) => (connection) => connection.executeUnprepared(text, [], undefined)
      const withTransaction = SqlClient.makeWithTransaction({
        transactionTag,
        spanAttributes: [],
        acquireConnection: Effect.flatMap(Scope.make(), (scope) =>
          Effect.zip(Effect.succeed(scope), Scope.extend(sql.reserve, scope))
        ),
        begin: command("BEGIN"),
        savepoint: command(`SAVEPOINT ${savepoint}`),
        commit: command("COMMIT"),
        rollback: command("ROLLBACK"),
        rollbackSavepoint: command(`ROLLBACK TO SAVEPOINT ${savepoint}`)
      })
      const changed = Layer.succeed(PgClient.PgClient, Object.assign(sql, { withTransaction }))
      return (yield* Effect.flip(start(Layer.provide(layer(), changed)))).message
    })

  live("keeps its transaction under another key", function* () {
    expect(yield* refusalOf(Context.GenericTag("renamed"), "effect_sql_1")).toMatch(/unknown context key.*peer range/)
  })

  live("names its savepoints in another way", function* () {
    expect(yield* refusalOf(SqlClient.TransactionConnection, "renamed")).toMatch(/savepoints in an unknown way/)
  })
})

live("Outbox.layer refuses to start on a client whose connections it cannot watch", function* () {
  const sql = yield* poolOfOne
  const wrapped = Effect.map(sql.reserve, (connection) => lend(connection))
  const changed = Layer.succeed(PgClient.PgClient, Object.assign(sql, { reserve: wrapped }))
  const error = yield* Effect.flip(start(Layer.provide(Outbox.layer({ source: "shop", table: unique() }), changed)))
  expect(error.message).toContain("connections of an unknown kind")
})

live("both Layers start on a client whose withTransaction sends SQL of its own", function* () {
  const sql = yield* poolOfOne
  const { withTransaction } = sql
  const setTenant = sql`SELECT set_config('app.tenant', ${"a"}, true)`
  const setUp = Effect.all([setTenant, setTenant.raw, setTenant.values, setTenant.unprepared])
  const withTenant = (body: Effect.Effect<unknown>) => withTransaction(Effect.zipRight(setUp, body))
  const changed = Layer.succeed(PgClient.PgClient, Object.assign(sql, { withTransaction: withTenant }))
  const layers = Layer.merge(PostgresStorage.layer({ table: unique() }), Outbox.layer({ source: "a", table: unique() }))
  const { run } = yield* start(Layer.provide(layers, changed))
  yield* run(sql.withTransaction(Outbox.enqueue(Schema.String, { topic: "t", payload: "" })))
  expect((yield* run(Outbox.backlog)).size).toBe(1)
})
