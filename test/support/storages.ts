import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Redacted, type Scope } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { randomBytes } from "node:crypto"
import { inject } from "vitest"

/** A name that no other test uses, for a table or a key prefix. */
export const unique = (label = "t") => `${label}_${randomBytes(6).toString("hex")}`

export const pgClient = (config: PgClient.PgClientConfig = {}) =>
  PgClient.layer({ url: Redacted.make(inject("postgresUrl")), connectTimeout: "100 seconds", ...config })

/** Makes Layers that share one store, as separate workers would. */
export type Worker = (options?: Storage.Options) => Layer.Layer<Storage.Storage, unknown>

/** The three storages. Each `fresh` is an empty store of its own, on the shared servers. */
export const storages: ReadonlyArray<{ name: string; fresh: Effect.Effect<Worker, never, Scope.Scope> }> = [
  {
    name: "memory",
    fresh: Effect.map(
      MemoryStorage.backend(),
      (backend) => (options) => Storage.layer(Effect.succeed(backend), options)
    )
  },
  {
    name: "redis",
    fresh: Effect.sync(() => {
      const keyPrefix = `${unique()}:`
      return (options) => RedisStorage.layer({ url: inject("redisUrl"), keyPrefix, ...options })
    })
  },
  {
    name: "postgres",
    fresh: Effect.sync(() => {
      const table = unique()
      return (options) =>
        PostgresStorage.layer({ table, ...options }).pipe(Layer.provide(pgClient({ maxConnections: 2 })))
    })
  }
]
