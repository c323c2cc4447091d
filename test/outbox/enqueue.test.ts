import { PgClient } from "@effect/sql-pg"
import { sql as drizzleSql } from "drizzle-orm"
import { drizzle } from "drizzle-orm/node-postgres"
import { integer, pgTable } from "drizzle-orm/pg-core"
import { Deferred, Effect, Fiber, Schema, String as Text } from "effect"
import { Envelope } from "effect-idempotency"
import * as Inbox from "effect-idempotency/inbox"
import * as Outbox from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import pg from "pg"
import { validate, version } from "uuid"
import { describe, expect, inject, it, onTestFinished } from "vitest"
import { backlogIs, enqueue, found, freshTable, makeBroker, names, query, quick, refuse } from "./harness.js"
import { send, startRelay, transaction, withOutbox } from "./harness.js"

const url = inject("postgresUrl")
const size = Effect.map(Outbox.backlog, (backlog) => backlog.size)

const relayed = Effect.gen(function* () {
  const broker = makeBroker()
  yield* startRelay(broker.layer)
  yield* backlogIs(0)
  return broker.messages
})

describe("enqueue", () => {
  it("publishes the envelope that it returned, with its metadata and trace context", () =>
    withOutbox(
      url,
      () =>
        Effect.gen(function* () {
          const Order = Schema.Struct({ at: Schema.Date, total: Schema.BigInt, note: Schema.optional(Schema.String) })
          const payload = { at: new Date(0), total: 2n ** 80n }
          const metadata = { topic: "orders", orderingKey: "o-1", correlationId: "c-1", causationId: "m-0" }
          const span = yield* Effect.makeSpanScoped("request")
          const envelope = yield* transaction(Outbox.enqueue(Order, { ...metadata, payload })).pipe(
            Effect.withParentSpan(span)
          )
          expect(validate(envelope.id) && version(envelope.id)).toBe(7)
          expect(envelope).toMatchObject({ ...metadata, source: "shop", payload })
          expect(envelope.traceparent).toMatch(new RegExp(`^00-${span.traceId}-[0-9a-f]{16}-01$`))
          const [{ body, ...head }] = yield* relayed
          expect({ ...head, payload }).toEqual({ ...envelope, dedupeId: expect.any(String) })
          expect(Schema.decodeSync(Schema.parseJson(Envelope.schema(Order)))(body)).toEqual(envelope)
        }),
      { source: "shop" }
    ))

  it("keeps any text and any number as it is", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const text = `'); DROP TABLE x; -- $$ $1 \\ " }, \n\t\u001e 注文 🙂`
        const payloads = ["\0", "\ud800", "\\u0000", text, 1e308, 5e-324, 2 ** 53, null, [], { z: 1, a: { "\0": [] } }]
        const messages = payloads.map((payload) => ({ topic: text, orderingKey: text, source: text, payload }))
        const envelopes = yield* transaction(Outbox.enqueue(Schema.Unknown, messages))
        expect((yield* relayed).map(({ body }) => JSON.parse(body))).toEqual(envelopes)
      })
    ))

  it("leaves nothing after a rollback, of the transaction or of a savepoint", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const undone = (name: string) => Effect.ignore(transaction(Effect.zipRight(enqueue(name), Effect.fail("no"))))
        yield* undone("a/0")
        yield* transaction(Effect.all([enqueue("a/1"), undone("a/2"), enqueue(), enqueue("a/3")]))
        expect((yield* relayed).map(({ id }) => id)).toEqual(["a/1", "a/3"])
      })
    ))

  it("commits once with an inbox handler that fails, succeeds and is delivered again", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        let runs = 0
        const handle = Inbox.withIdempotency(
          (_message: { id: string }) =>
            Effect.flatMap(enqueue(`a/${++runs}`), () => (runs === 1 ? Effect.fail("no") : Effect.void)),
          { name: "forward" }
        )
        yield* Effect.replicateEffect(Effect.ignore(Effect.suspend(() => handle({ id: "m" }))), 3)
        expect((yield* relayed).map(({ id }) => id)).toEqual(["a/2"])
      }).pipe(Effect.provide(PostgresStorage.layer({ table: `${table}_inbox` })))
    ))

  it("is refused outside a transaction", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        expect(yield* Effect.flip(enqueue("x"))).toBeInstanceOf(Outbox.NoTransaction)
        expect(yield* size).toBe(0)
      })
    ))

  it.each([
    { tracing: true, lent: false, before: 0, nested: false },
    { tracing: true, lent: true, before: 0, nested: false },
    { tracing: true, lent: true, before: 0, nested: true },
    { tracing: false, lent: false, before: 0, nested: false },
    { tracing: false, lent: true, before: 1, nested: false },
    { tracing: false, lent: true, before: 0, nested: false },
    { tracing: false, lent: true, before: 0, nested: true }
  ])("is refused in a fiber that outlived its transaction: %o", ({ before, lent, nested, tracing }) =>
    withOutbox(
      url,
      () =>
        Effect.gen(function* () {
          const go = yield* Deferred.make<void>()
          const late = Effect.zipRight(Deferred.await(go), nested ? send("late") : enqueue("late"))
          const fiber = yield* transaction(Effect.zipRight(enqueue(...names("m", before)), Effect.forkDaemon(late)))
          const finish = Effect.zipRight(Deferred.succeed(go, undefined), Effect.flip(Fiber.join(fiber)))
          expect(yield* lent ? transaction(finish) : finish).toBeInstanceOf(Outbox.NoTransaction)
          expect(yield* size).toBe(before)
        }).pipe(Effect.withTracerEnabled(tracing)),
      { client: { maxConnections: 1 } }
    )
  )

  const circular: Record<string, unknown> = {}
  circular.self = circular
  it.each([
    [{ payload: { n: NaN } }, 'NaN at "n"'],
    [{ payload: [1n] }, "bigint"],
    [{ payload: { at: new Date() } }, 'Date at "at"'],
    [{ payload: new Map() }, "Map"],
    [{ payload: Buffer.from("x") }, "Buffer"],
    [{ payload: [undefined] }, "undefined"],
    [{ payload: undefined }, "undefined"],
    [{ payload: circular }, "circular"],
    [{ payload: "é".repeat(500_000) }, "1000002 bytes, and maxPayloadBytes is 1000000"],
    [{ topic: "" }, "topic is empty"],
    [{ id: 7 }, "id is not a string"],
    [{ orderingKey: "a\0" }, "orderingKey holds a NUL"],
    [{ source: "\udc00" }, "source holds a lone surrogate"],
    [{ correlationId: "é".repeat(513) }, "correlationId is longer than 1,024 bytes"]
  ])("refuses bad message %#, and with it the whole call but not the transaction", (bad, reason) =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const good = { topic: "t", payload: 1 }
        const call = Effect.flip(Outbox.enqueue(Schema.Unknown, [good, { ...good, ...bad } as typeof good]))
        const error = yield* transaction(Effect.zipLeft(call, enqueue("next")))
        expect(error).toMatchObject({ _tag: "InvalidMessage", index: 1, message: expect.stringContaining(reason) })
        expect(yield* size).toBe(1)
      })
    )
  )

  it("says where a payload breaks its Schema without quoting it", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const Card = Schema.Struct({ number: Schema.String.pipe(Schema.maxLength(3)) })
        const error = yield* Effect.flip(transaction(Outbox.enqueue(Card, { topic: "t", payload: { number: "4242" } })))
        expect(error.message).toContain("payload.number")
        expect(JSON.stringify(error)).not.toContain("4242")
      })
    ))

  it("takes more ordering keys in one transaction than Postgres has locks", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        yield* send(...names("k", 40_000).map((key) => `${key}/0`))
        expect(yield* size).toBe(40_000)
      })
    ))

  it.each([
    [{ table: "a;b" }, "table must be"],
    [{ maxPayloadBytes: 0 }, "maxPayloadBytes"],
    [{ source: "" }, "source"],
    [{ source: undefined }, "source is required"]
  ])("refuses the options %o", (options, reason) =>
    expect(withOutbox(url, () => Effect.void, options)).rejects.toThrow(reason)
  )
})

describe("the tables", () => {
  it("are made once by many processes starting together", async () => {
    const table = freshTable()
    await Promise.all(names("m", 5).map((name) => withOutbox(url, () => send(name), { table })))
    expect(await withOutbox(url, () => size, { table })).toBe(5)
  })

  it("are found whatever a transaction does to its search_path", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const leave = query("SET LOCAL search_path = pg_catalog")
        yield* transaction(Effect.all([leave, enqueue("a/1"), size]))
        yield* transaction(Effect.all([enqueue("a/2"), leave]))
        expect((yield* relayed).map(({ id }) => id)).toEqual(["a/1", "a/2"])
      })
    ))

  it("can live in a schema of any name", async () => {
    const schema = `"it's ""$$ ${freshTable()}"`
    await withOutbox(url, () => query(`CREATE SCHEMA ${schema}`))
    const options = `-c search_path=${schema.replaceAll(" ", "\\ ")}`
    await withOutbox(`${url}?options=${encodeURIComponent(options)}`, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker()
        yield* send("a/1", "a/2")
        yield* startRelay(broker.layer, {})
        yield* found(`SELECT FROM ${schema}.${table}_asleep WHERE last_value = 1`)
        yield* backlogIs(0)
        expect(broker.confirmed).toEqual(["a/1", "a/2"])
      })
    )
  })

  it("can be made by the user's own tool, twice, in a schema", async () => {
    const schema = freshTable()
    const options = { table: `${schema}.Ausgänge`, migrate: false }
    await expect(withOutbox(url, () => Effect.void, options)).rejects.toThrow("migrationSql()")
    await withOutbox(url, () => query(`CREATE SCHEMA ${schema}; ${Outbox.migrationSql(options).repeat(2)}`))
    expect(await withOutbox(url, () => Effect.zipRight(send("a/1"), relayed), options)).toMatchObject([{ id: "a/1" }])
  })

  it("outlast a rollback of the transaction that the Layer was built in", async () => {
    const table = freshTable()
    const build = Effect.provide(Effect.fail("undo"), Outbox.layer({ source: "shop", table }))
    await withOutbox(url, () => Effect.flip(transaction(build)))
    expect(await withOutbox(url, () => size, { table, migrate: false })).toBe(0)
  })

  it("need only the documented grants", async () => {
    const table = freshTable()
    const grants = `CREATE ROLE ${table} LOGIN;
      GRANT SELECT, INSERT, UPDATE, DELETE ON ${table}, ${table}_claims TO ${table};
      GRANT SELECT, INSERT ON ${table}_sources TO ${table};
      GRANT USAGE, UPDATE ON ${table}_asleep TO ${table}`
    await withOutbox(url, () => query(grants), { table })
    const body = Effect.gen(function* () {
      yield* query(`SELECT setval('${table}_asleep', 1)`)
      yield* send("a/1")
      expect(yield* query("SELECT current_user")).toEqual([{ current_user: table }])
      return yield* relayed
    })
    const asRole = url.replace("//postgres@", `//${table}@`)
    expect(await withOutbox(asRole, () => body, { table })).toMatchObject([{ id: "a/1" }])
  })

  it("work through a client that renames columns, parses types its own way and has one connection", () =>
    withOutbox(
      url,
      () =>
        Effect.gen(function* () {
          const sql = yield* PgClient.PgClient
          const broker = makeBroker(({ id }) => (id === "bad" ? refuse() : sql`SELECT 1`))
          yield* startRelay(broker.layer, { ...quick, maxAttempts: 1 })
          const payload = { snake_case: 1, camelCase: 2 }
          yield* transaction(Outbox.enqueue(Schema.Unknown, { topic: "t", orderingKey: "k", payload }))
          yield* send("bad")
          yield* backlogIs(0, 1)
          expect(broker.messages.map(({ body }) => JSON.parse(body).payload)).toEqual([payload])
          expect(yield* Outbox.listParked()).toMatchObject([{ id: "bad", attempts: 1, error: "refused" }])
          expect(yield* Outbox.discard(["bad"])).toBe(1)
        }),
      {
        table: `camelCase${freshTable()}`,
        client: {
          maxConnections: 1,
          transformQueryNames: Text.camelToSnake,
          transformResultNames: Text.toUpperCase,
          types: { getTypeParser: (oid: number) => (oid === pg.types.builtins.TEXT ? String : () => "mangled") }
        }
      }
    ))
})

describe("enqueueWith", () => {
  const connect = () => {
    const pool = new pg.Pool({ connectionString: url })
    onTestFinished(() => pool.end())
    return pool
  }
  const through =
    (db: Pick<ReturnType<typeof drizzle>, "execute">): Outbox.Execute =>
    ({ strings, values }) =>
      db.execute(drizzleSql(strings, ...values))

  it("commits and rolls back with a Drizzle transaction, and is refused outside one", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const db = drizzle(connect())
        const orders = pgTable(`${table}_orders`, { id: integer() })
        yield* query(`CREATE TABLE ${table}_orders (id int)`)
        const announce = (execute: Outbox.Execute, payload: number) =>
          Outbox.enqueueWith(
            execute,
            Schema.Number,
            { topic: "it's $1", orderingKey: "k", payload },
            { source: "shop", table }
          )
        const place = (id: number, commit: boolean) =>
          db.transaction(async (tx) => {
            await tx.insert(orders).values({ id })
            const envelope = await Effect.runPromise(announce(through(tx), id))
            return commit ? envelope : tx.rollback()
          })
        const envelope = yield* Effect.promise(() => place(1, true))
        yield* Effect.promise(() => expect(place(2, false)).rejects.toThrow("Rollback"))
        expect(yield* Effect.flip(announce(through(db), 3))).toBeInstanceOf(Outbox.NoTransaction)
        expect(yield* Effect.promise(() => db.select().from(orders))).toEqual([{ id: 1 }])
        expect((yield* relayed).map(({ body }) => JSON.parse(body))).toEqual([envelope])
      })
    ))

  it("requires a source", async () => {
    const call = Outbox.enqueueWith(async () => {}, Schema.Number, { topic: "t", payload: 1 }, undefined as never)
    await expect(Effect.runPromise(call)).rejects.toThrow("source is required")
  })

  it("takes a node-postgres client, and reports its errors", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const connection = yield* Effect.acquireRelease(
          Effect.promise(() => connect().connect()),
          (connection) => Effect.sync(() => connection.release())
        )
        const execute: Outbox.Execute = ({ text, values }) => connection.query(text, values)
        const messages = [1, 2].map((payload) => ({ topic: "t", payload }))
        yield* Effect.promise(() => connection.query("BEGIN"))
        expect(yield* Outbox.enqueueWith(execute, Schema.Number, messages, { source: "shop", table })).toHaveLength(2)
        yield* Effect.promise(() => connection.query("COMMIT; BEGIN"))
        const error = yield* Effect.flip(
          Outbox.enqueueWith(execute, Schema.Number, messages, { source: "shop", table: "missing" })
        )
        expect(error).toMatchObject({ _tag: "SqlError", cause: { code: "42P01" } })
        expect(error.message).toContain("migrationSql()")
        expect(yield* size).toBe(2)
      })
    ))
})
