import { PgClient } from "@effect/sql-pg"
import { expect } from "@effect/vitest"
import { Effect, Fiber, Layer, Redacted, Schema } from "effect"
import { claim, downstreamKey, type Storage, withIdempotency } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { faultyStorage } from "effect-idempotency/testing"
import { Redis } from "ioredis"
import { createHash } from "node:crypto"
import { inject } from "vitest"
import { defectOf, job, jobKey } from "../support/handlers.js"
import { session } from "../support/postgres.js"
import { live, onTestClock, patient } from "../support/scenario.js"
import { pgClient, unique } from "../support/storages.js"

const digest = (key: string) => createHash("sha256").update(key).digest("hex").slice(0, 32)
const text = { ...job, success: Schema.String }

onTestClock("it is a digest of the stored key, in every run, fork and claim", function* ({ worker }) {
  const [a, b] = [yield* worker(), yield* worker()]
  const inFork = Effect.flatMap(Effect.fork(downstreamKey), Fiber.join)
  expect(yield* Effect.flip(a.run(withIdempotency(Effect.flip(downstreamKey), job)))).toBe(digest(jobKey))
  expect(yield* a.run(Effect.scoped(Effect.zipRight(claim(job), downstreamKey)))).toBe(digest(jobKey))
  expect(yield* b.run(withIdempotency(inFork, text))).toBe(digest(jobKey))
})

onTestClock("it belongs to the innermost guard, and to none afterwards", function* ({ worker }) {
  const a = yield* worker()
  const nested = Effect.all([downstreamKey, withIdempotency(downstreamKey, { ...text, name: "inner" }), downstreamKey])
  const keys = yield* a.run(withIdempotency(nested, { ...job, success: Schema.Array(Schema.String) }))
  expect(keys).toEqual([jobKey, "idempotency:effect:inner:k", jobKey].map(digest))
  expect(yield* defectOf(downstreamKey)).toContain("inside a guarded handler")
})

onTestClock("it is the same whether an earlier claim in the handler ran or was replayed", function* ({ worker }) {
  const a = yield* worker()
  const step = Effect.flatMap(claim({ ...job, name: "step" }), (found) =>
    found._tag === "Claimed" ? found.confirm() : Effect.void
  )
  const attempt = Effect.flip(
    a.run(withIdempotency(Effect.scoped(Effect.zipRight(step, Effect.flip(downstreamKey))), job))
  )
  expect([yield* attempt, yield* attempt]).toEqual([digest(jobKey), digest(jobKey)])
})

onTestClock("in a keyless call it is steady, but new for each call", function* ({ worker }) {
  const twice = Effect.all([downstreamKey, downstreamKey])
  const call = (yield* worker()).run(
    withIdempotency(twice, { ...job, key: null, success: Schema.Array(Schema.String) })
  )
  const keys = [...(yield* call), ...(yield* call)]
  expect(keys.join("")).toMatch(/^([0-9a-f]{32})\1(?!\1)([0-9a-f]{32})\2$/)
})

const keyOn = <E>(layer: Layer.Layer<Storage.Storage, E>) =>
  Effect.provide(Effect.flip(withIdempotency(Effect.flip(downstreamKey), job)), layer)

live(
  "applications under different Redis prefixes have different keys, and one without keeps the plain one",
  function* () {
    const url = inject("redisUrl")
    const client = new Redis(url, { keyPrefix: "us:" })
    yield* Effect.addFinalizer(() => Effect.sync(() => client.disconnect()))
    const ways = [{ url, keyPrefix: "eu:" }, { client }, { url }, { url, keyPrefix: "eu:", downstreamPrefix: "" }]
    const keys = yield* Effect.forEach(ways, (options) => keyOn(RedisStorage.layer({ ...options, ...patient })))
    expect(keys).toEqual([`eu:${jobKey}`, `us:${jobKey}`, jobKey, jobKey].map(digest))
    expect(yield* keyOn(Layer.provide(faultyStorage([]), RedisStorage.layer({ client, ...patient })))).toBe(keys[1])
  }
)

live("so do those with Postgres tables of their own, however the table is spelled or found", function* () {
  const [database, admin] = [unique(), yield* session]
  yield* admin(`CREATE DATABASE ${database}`)
  const on = (table: string | undefined, path = "public") => {
    const url = Object.assign(new URL(inject("postgresUrl")), { pathname: database })
    url.searchParams.set("options", `-c search_path=${path}`)
    const client = pgClient({ url: Redacted.make(url.href) })
    const schema = Effect.flatMap(PgClient.PgClient, (sql) => sql.unsafe(`CREATE SCHEMA IF NOT EXISTS ${path}`))
    const layer = Layer.provide(PostgresStorage.layer({ table, ...patient }), client)
    return Effect.zipRight(Effect.provide(schema, client), keyOn(layer))
  }
  const keys = yield* Effect.all([on(undefined), on("public.idempotency_keys"), on("eu"), on(undefined, "north")])
  expect(keys).toEqual([jobKey, jobKey, `public.eu:${jobKey}`, `north.idempotency_keys:${jobKey}`].map(digest))
})
