import { PgClient } from "@effect/sql-pg"
import { Layer, Redacted } from "effect"
import type { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"

// The server may be someone's own, so the demo's records soon expire.
const options: Storage.Options = { retention: "10 minutes" }

/** The storage that the environment asks for. Nothing else in the demo depends on which it is. */
export const chooseStorage = (
  env: NodeJS.ProcessEnv
): { readonly name: string; readonly layer: Layer.Layer<Storage.Storage, Error> } => {
  if (env.REDIS_URL) return { name: "Redis", layer: RedisStorage.layer({ url: env.REDIS_URL, ...options }) }
  if (!env.DATABASE_URL) return { name: "memory", layer: MemoryStorage.layer(options) }
  const client = PgClient.layer({ url: Redacted.make(env.DATABASE_URL) })
  return {
    name: "Postgres",
    layer: PostgresStorage.layer({ table: "idempotency_demo", ...options }).pipe(Layer.provide(client))
  }
}
