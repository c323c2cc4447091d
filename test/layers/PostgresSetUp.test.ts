import { PgClient } from "@effect/sql-pg"
import { describe, expect } from "@effect/vitest"
import { Config, ConfigProvider, Effect, Layer, Redacted, Stream, String as Text } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import pg from "pg"
import { inject } from "vitest"
import { counter, defectOf, job, jobKey, numbered, together } from "../support/handlers.js"
import { postgresWorker, session } from "../support/postgres.js"
import { entryOf, live, patient, start } from "../support/scenario.js"
import { pgClient, unique } from "../support/storages.js"

/** Every operation of the Layer, once. */
const worksFully = Effect.gen(function* () {
  const call = withIdempotency(counter().next, { ...numbered, fingerprint: 1, retention: "1 day" })
  yield* Effect.flip(withIdempotency(Effect.fail("busy"), job))
  expect(yield* Effect.all([call, call])).toEqual([1, 1])
  const entry = yield* entryOf(jobKey)
  expect(entry).toMatchObject({ state: "processed", expiresAt: expect.any(Date), outcome: { value: 1 } })
  expect([...(yield* Stream.runCollect(Storage.list()))]).toEqual([entry])
  expect(yield* Storage.forget(jobKey)).toBe(true)
})

const overPool = (table: string, config: pg.PoolConfig) => {
  const acquire = Effect.acquireRelease(
    Effect.sync(() => new pg.Pool(config)),
    (pool) => Effect.promise(() => pool.end())
  )
  return start(PostgresStorage.layer({ table, ...patient }).pipe(Layer.provide(PgClient.layerFromPool({ acquire }))))
}

describe.concurrent("setting up the Postgres Layer", () => {
  live("six workers migrate one table at once", function* () {
    const [table, handler] = [unique(), counter()]
    const workers = yield* together(6, () => postgresWorker({ table }))
    yield* together(6, (i) => workers[i]!.run(withIdempotency(handler.run, job)))
    expect(handler.runs).toBe(1)
  })

  live("a start on a migrated table does not wait behind a writer", function* () {
    const [table, sql] = [unique(), yield* session]
    yield* postgresWorker({ table })
    yield* sql(`BEGIN; LOCK TABLE ${table} IN ROW EXCLUSIVE MODE`)
    yield* (yield* postgresWorker({ table })).run(worksFully)
  })

  live("with migrate off it asks for migrationSql, which is safe to run again", function* () {
    const [table, sql] = [unique(), yield* session]
    const error = yield* Effect.flip(postgresWorker({ table, migrate: false }))
    expect(error).toMatchObject({
      _tag: "StorageError",
      operation: "start",
      detail: expect.stringContaining("migrationSql")
    })
    expect(yield* sql(`SELECT to_regclass('${table}')`)).toEqual([[null]])
    yield* sql(PostgresStorage.migrationSql({ table }))
    const a = yield* postgresWorker({ table, migrate: false })
    yield* a.run(withIdempotency(Effect.void, { ...job, key: "kept" }))
    yield* sql(PostgresStorage.migrationSql({ table }))
    expect(yield* sql(`SELECT key FROM ${table}`)).toEqual([["idempotency:effect:job:kept"]])
    expect(PostgresStorage.migrationSql()).toContain('"idempotency_keys"')
  })

  live("a table may have a schema, capitals and other scripts, but not SQL", function* () {
    const [schema, sql] = [unique("Schéma"), yield* session]
    yield* sql(`CREATE SCHEMA "${schema}"`)
    yield* (yield* postgresWorker({ table: `${schema}.Ключи-1` })).run(worksFully)
    for (const table of ["", "a.b.c", 'a"; DROP TABLE b; --', "x".repeat(49)]) {
      expect(yield* defectOf(postgresWorker({ table }))).toContain("table must be")
    }
    expect(yield* Effect.flip(postgresWorker({ table: `${unique()}.keys` }))).toMatchObject({
      detail: expect.stringContaining("does not exist")
    })
  })

  live("a table of that name that is the application's own is refused, and left as it was", function* () {
    const [table, sql] = [unique(), yield* session]
    yield* sql(
      `CREATE TABLE ${table} (key text PRIMARY KEY, response jsonb, expires_at timestamptz); COMMENT ON TABLE ${table} IS 'ours'`
    )
    yield* sql(`INSERT INTO ${table} VALUES ('old', '{}', now() - interval '1 day')`)
    const error = yield* Effect.flip(Effect.as(postgresWorker({ table }), "It started"))
    expect(error).toMatchObject({ _tag: "StorageError", operation: "start", detail: expect.stringContaining(table) })
    expect(yield* sql(`SELECT obj_description('${table}'::regclass), key FROM ${table}`)).toEqual([["ours", "old"]])
  })

  live("a database whose encoding cannot hold every key and result is refused", function* () {
    const [database, sql] = [unique(), yield* session]
    yield* sql(`CREATE DATABASE ${database} ENCODING 'LATIN1' TEMPLATE template0`)
    const url = Redacted.make(inject("postgresUrl").replace(/postgres$/, database))
    const error = yield* Effect.flip(Effect.as(postgresWorker({}, { url }), "It started"))
    expect(error).toMatchObject({ _tag: "StorageError", operation: "start", detail: expect.stringContaining("LATIN1") })
  })

  live("a client's name transforms and type parsers change nothing", function* (logs) {
    const types = { getTypeParser: () => (text: string) => text }
    const client = {
      transformQueryNames: Text.camelToSnake,
      transformResultNames: Text.snakeToCamel,
      transformJson: true,
      types
    }
    yield* (yield* postgresWorker({ table: unique("camelCase") }, client as never)).run(worksFully)
    expect(logs).toEqual([])
  })

  live("it works over a user's own pool", function* (logs) {
    yield* (yield* overPool(unique(), { connectionString: inject("postgresUrl"), max: 1 })).run(worksFully)
    expect(logs).toEqual([])
  })

  live("over a pool whose hook picks the schema, it uses that schema's table", function* () {
    const [table, schema, sql] = [unique(), unique(), yield* session]
    yield* sql(`CREATE SCHEMA ${schema}; ${PostgresStorage.migrationSql({ table })}`)
    const a = yield* overPool(table, {
      connectionString: inject("postgresUrl"),
      onConnect: (client) => client.query(`SET search_path = ${schema}`)
    } as pg.PoolConfig)
    yield* a.run(withIdempotency(Effect.void, job))
    expect(
      yield* sql(`SELECT (SELECT count(*) FROM ${schema}.${table}), (SELECT count(*) FROM public.${table})`)
    ).toEqual([["1", "0"]])
  })

  live("layerConfig reads its options from Config", function* () {
    const [table, sql] = [unique(), yield* session]
    const layer = PostgresStorage.layerConfig({
      table: Config.string("TABLE"),
      timeout: Config.duration("TIMEOUT")
    }).pipe(Layer.provide(pgClient({ connectTimeout: "100 seconds" })))
    const startWith = (values: object) => Effect.withConfigProvider(start(layer), ConfigProvider.fromJson(values))
    yield* (yield* startWith({ TABLE: table, TIMEOUT: patient.timeout })).run(withIdempotency(Effect.void, job))
    expect(yield* sql(`SELECT key FROM ${table}`)).toEqual([[jobKey]])
    expect(String(yield* Effect.flip(startWith({})))).toContain("TABLE")
  })
})
