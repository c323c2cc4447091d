// The samples were written by the version that they name, and are never edited: every later version must open them.
import { PgClient } from "@effect/sql-pg"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Option } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as Inbox from "effect-idempotency/inbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { Redis } from "ioredis"
import { readFileSync } from "node:fs"
import { inject } from "vitest"
import { pgClient, unique } from "../support/storages.js"
import { calls, Declined, receipt, Receipt } from "./recordCalls.js"

const sample = (name: string) => readFileSync(new URL(`samples/${name}`, import.meta.url), "utf8")

const mustNotRun = Effect.dieMessage("The handler ran again")

const opensWhole = Effect.gen(function* () {
  const again = calls(() => mustNotRun)
  expect(yield* again.plain).toBeUndefined()
  expect(yield* again.result).toEqual(receipt)
  expect(yield* Effect.flip(again.finalError)).toEqual(new Declined({ code: "no|funds" }))
  expect(yield* Effect.flip(again.tooLarge)).toMatchObject({ _tag: "ResultUnavailable", reason: "notStored" })
  expect(yield* again.longKey).toBeUndefined()
  expect(yield* again.queue).toBeUndefined()
  expect(yield* again.event).toBeUndefined()
  expect(yield* again.command).toEqual(receipt)
  expect(yield* Effect.flip(again.inFlight)).toMatchObject({ _tag: "InFlight" })
  expect(Option.getOrThrow(yield* Storage.inspect("idempotency:effect:slow:o-1"))).toMatchObject({
    state: "inFlight",
    holder: "worker-1"
  })
  const otherInput = withIdempotency(mustNotRun, { name: "charge", key: "o:1{é}%", fingerprint: 1, success: Receipt })
  expect(yield* Effect.flip(otherInput)).toMatchObject({ _tag: "KeyReused" })
})

describe("version 1", () => {
  it.live("Redis records", () =>
    Effect.gen(function* () {
      const keyPrefix = `${unique()}:`
      const client = new Redis(inject("redisUrl"), { keyPrefix })
      yield* Effect.addFinalizer(() => Effect.sync(() => client.disconnect()))
      for (const { key, ttl, value } of JSON.parse(sample("redis-v1.json"))) {
        yield* Effect.promise(() => (ttl < 0 ? client.set(key, value) : client.set(key, value, "PX", ttl)))
      }
      yield* Effect.provide(opensWhole, RedisStorage.layer({ client }))
    }).pipe(Effect.scoped)
  )

  it.live("Postgres tables and rows", () =>
    Effect.gen(function* () {
      const sql = yield* PgClient.PgClient
      const table = unique()
      yield* sql.unsafe(sample("postgres-v1.sql").replaceAll("idempotency_keys", table)).raw
      yield* sql.unsafe(`INSERT INTO ${table} SELECT * FROM json_populate_recordset(NULL::${table}, $1)`, [
        sample("postgres-v1.json")
      ])
      const inbox = Inbox.withIdempotency(() => mustNotRun, { name: "orders", success: Receipt })
      yield* Effect.gen(function* () {
        yield* opensWhole
        expect(yield* inbox({ id: "m-1", source: "shop" })).toEqual(receipt)
        expect(yield* withIdempotency(Effect.succeed(receipt), { name: "new", key: "k", success: Receipt })).toEqual(
          receipt
        )
      }).pipe(Effect.provide(PostgresStorage.layer({ table })))
    }).pipe(Effect.provide(pgClient()))
  )
})
