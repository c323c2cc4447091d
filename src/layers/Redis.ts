import * as Config from "effect/Config"
import type { ConfigError } from "effect/ConfigError"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Redacted from "effect/Redacted"
import type { Cluster, Redis } from "ioredis"
import type { StorageError } from "../core/Errors.js"
import * as Storage from "../Storage.js"
import { storageError } from "../core/failure.js"
import { timeoutOf } from "../core/limits.js"
import { isCluster, makeBackend, masters } from "./redis/backend.js"
import { checkPrivileges, hasOtherShards, refuseEviction } from "./redis/checks.js"
import { open, openCluster, ready } from "./redis/connect.js"

/** What both ways of connecting take. */
export interface CommonOptions extends Storage.Options {
  /** Start even on a server that can evict keys. An evicted key's handler runs again. Default false. */
  readonly allowEviction?: boolean | undefined
}

/** The Layer opens a connection, and closes it. */
export interface UrlOptions extends CommonOptions {
  /** `redis://` or `rediss://`, or the path of a socket. It can be any endpoint of a cluster. */
  readonly url: string | Redacted.Redacted<string>
  /** Put before every key, so that applications can share a server. It is part of `downstreamKey`. */
  readonly keyPrefix?: string | undefined
  readonly client?: undefined
}

/** The Layer uses your client, with its `keyPrefix`, and leaves it open. */
export interface ClientOptions extends CommonOptions {
  /** A standalone, Sentinel or Cluster client. */
  readonly client: Redis | Cluster
  readonly url?: undefined
  readonly keyPrefix?: undefined
}

/**
 * Storage on Redis. It fails to start if the server cannot be reached, can evict keys, or denies a command that it needs.
 * Redis keeps what its persistence and replication keep: a record that it loses lets that handler run again.
 *
 * @example
 * program.pipe(Effect.provide(RedisStorage.layer({ url: "redis://localhost:6379" })))
 */
export const layer = (options: UrlOptions | ClientOptions): Layer.Layer<Storage.Storage, StorageError> =>
  Storage.layer(
    Effect.gen(function* () {
      const timeout = timeoutOf(options)
      if (options.client !== undefined && (options.keyPrefix !== undefined || options.url !== undefined)) {
        throw new TypeError("With a client, set keyPrefix and the url on that client, not on the Layer")
      }
      const step = <A>(effect: Effect.Effect<A, unknown>): Effect.Effect<A, StorageError> =>
        Effect.interruptible(effect).pipe(
          Effect.timeoutFail({ duration: timeout, onTimeout: () => `no answer within ${timeout} ms` }),
          Effect.mapError((cause) => storageError("start", "", cause))
        )
      let client = options.client ?? (yield* open(options.url, options.keyPrefix ?? "", timeout))
      yield* step(ready(client))
      if (!isCluster(client) && (yield* step(hasOtherShards(client)))) {
        const advice = "the client is connected to one node of a Redis Cluster. Give a Cluster client, or a url"
        if (options.client !== undefined) return yield* storageError("start", "", advice)
        client = yield* openCluster(client, timeout)
        yield* step(ready(client))
      }
      const toCheck = options.allowEviction === true ? [] : masters(client)
      yield* step(Effect.forEach(toCheck, refuseEviction, { concurrency: "unbounded" }))
      yield* step(checkPrivileges(client))
      return makeBackend(client)
    }),
    options
  )

/**
 * `layer`, with options from `Config`.
 *
 * @example
 * RedisStorage.layerConfig({ url: Config.redacted("REDIS_URL") })
 */
export const layerConfig = (
  options: Config.Config.Wrap<Omit<UrlOptions, "client">>
): Layer.Layer<Storage.Storage, StorageError | ConfigError> =>
  Layer.unwrapEffect(Effect.map(Config.unwrap(options), layer))
