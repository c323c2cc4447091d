// Our Layers, with their default settings. Each is imported only by the process that measures it.
import type { PgClient } from "@effect/sql-pg/PgClient"
import type { SqlClient } from "@effect/sql/SqlClient"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Redacted from "effect/Redacted"
import type { Storage } from "effect-idempotency"
import type { Setting } from "../harness/contestant.js"
import { poolSize } from "./pool.js"

export const pgClientLayer = async ({ url }: Setting): Promise<Layer.Layer<PgClient | SqlClient, unknown>> => {
  const { layer } = await import("@effect/sql-pg/PgClient")
  return layer({ url: Redacted.make(url), maxConnections: poolSize, idleTimeout: "10 minutes" })
}

export const storageLayer = async (setting: Setting): Promise<Layer.Layer<Storage.Storage, unknown>> => {
  switch (setting.store) {
    case "memory":
      return (await import("effect-idempotency/memory")).layer()
    case "redis":
      return (await import("effect-idempotency/redis")).layer({ url: setting.url })
    case "cluster": {
      const [{ Cluster }, { layer }] = await Promise.all([import("ioredis"), import("effect-idempotency/redis")])
      const connect = Effect.acquireRelease(
        Effect.sync(() => new Cluster([setting.url])),
        (client) => Effect.sync(() => client.disconnect())
      )
      return Layer.unwrapScoped(Effect.map(connect, (client) => layer({ client })))
    }
    case "postgres":
      return Layer.provide((await import("effect-idempotency/postgres")).layer(), await pgClientLayer(setting))
  }
}
