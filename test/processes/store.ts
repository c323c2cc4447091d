import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Redacted } from "effect"
import type { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { Cluster, Redis } from "ioredis"

type Address = { readonly host: string; readonly port: number }

/** Where records live, as data that can be sent to another process. */
export type Store =
  | { kind: "memory" }
  | { kind: "redis"; url: string; keyPrefix?: string }
  | { kind: "cluster"; nodes: ReadonlyArray<Address>; keyPrefix?: string }
  | { kind: "sentinel"; sentinels: ReadonlyArray<Address>; name: string; keyPrefix?: string }
  | { kind: "postgres"; url: string; table?: string; poolSize?: number; sweepInterval?: `${number} millis` }

/** Servers, without the functions that could not be sent. */
export const addresses = (servers: ReadonlyArray<Address>) => servers.map(({ host, port }) => ({ host, port }))

const withClient = (open: () => Redis | Cluster, options: Storage.Options) =>
  Effect.acquireRelease(
    Effect.sync(() => open().on("error", () => {})),
    (client) => Effect.sync(() => client.disconnect())
  ).pipe(
    Effect.map((client) => RedisStorage.layer({ client, ...options })),
    Layer.unwrapScoped
  )

/** The store's Layer, with every client setting at its default. On Postgres it also provides the client. */
export const layerOf = (store: Store, options: Storage.Options = {}): Layer.Layer<Storage.Storage, unknown> => {
  switch (store.kind) {
    case "memory":
      return MemoryStorage.layer(options)
    case "redis":
      return RedisStorage.layer({ url: store.url, keyPrefix: store.keyPrefix, ...options })
    case "cluster":
      return withClient(() => new Cluster([...store.nodes], { keyPrefix: store.keyPrefix ?? "" }), options)
    case "sentinel": {
      const { keyPrefix = "", name, sentinels } = store
      return withClient(() => new Redis({ sentinels: [...sentinels], name, keyPrefix }), options)
    }
    case "postgres": {
      const { poolSize, sweepInterval, table, url } = store
      const client = PgClient.layer({
        url: Redacted.make(url),
        maxConnections: poolSize,
        applicationName: options.holder
      })
      return Layer.provideMerge(PostgresStorage.layer({ table, sweepInterval, ...options }), client)
    }
  }
}
