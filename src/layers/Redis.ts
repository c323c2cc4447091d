import * as Config from "effect/Config"
import type { ConfigError } from "effect/ConfigError"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Redacted from "effect/Redacted"
import type * as Scope from "effect/Scope"
import { type Cluster, Redis } from "ioredis"
import { once } from "node:events"
import type { StorageError } from "../Errors.js"
import * as Storage from "../Storage.js"
import { startWithin } from "../storage/failure.js"
import { type Client, makeBackend, masters } from "./redis/backend.js"

/** What both ways of connecting take. */
export interface CommonOptions extends Storage.Options {
  /** Start even on a server that can evict keys. An evicted key's handler runs again. Default false. */
  readonly allowEviction?: boolean | undefined
}

/** The Layer opens a connection, and closes it. */
export interface UrlOptions extends CommonOptions {
  /** `redis://` or `rediss://`, or the path of a socket. */
  readonly url: string | Redacted.Redacted<string>
  /** Put before every key, so that applications can share a server. */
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
 * Storage on Redis. It fails to start if the server cannot be reached, or can evict keys.
 * Redis keeps what its persistence and replication keep: a record that it loses lets that handler run again.
 *
 * @example
 * program.pipe(Effect.provide(RedisStorage.layer({ url: "redis://localhost:6379" })))
 */
export const layer = (options: UrlOptions | ClientOptions): Layer.Layer<Storage.Storage, StorageError> =>
  Storage.layer(
    Effect.gen(function* () {
      const timeout = Storage.timeoutOf(options)
      if (options.client !== undefined && (options.keyPrefix !== undefined || options.url !== undefined)) {
        throw new TypeError("With a client, set keyPrefix and the url on that client, not on the Layer")
      }
      const client =
        options.client === undefined
          ? yield* Effect.tap(open(options), (opened) => dropSilentLink(opened, timeout))
          : options.client
      const check = Effect.tryPromise(async (signal) => {
        await ready(client, signal)
        if (options.allowEviction !== true) await Promise.all(masters(client).map(refuseEviction))
      })
      yield* startWithin(check, timeout)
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

const open = (options: UrlOptions): Effect.Effect<Redis, never, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.sync(() => {
      const given: unknown = Redacted.isRedacted(options.url) ? Redacted.value(options.url) : options.url
      // ioredis would take anything else, an unset variable included, to mean localhost.
      const url = String(given)
        .trim()
        .replace(/^rediss?:/i, (scheme) => scheme.toLowerCase())
      if (!url.startsWith("/") && !(/^rediss?:\/\/./.test(url) && URL.canParse(url))) {
        throw new TypeError(
          "RedisStorage.layer needs a client, or a url of the form redis://host:port, rediss://host:port or /path/to/socket"
        )
      }
      const client = new Redis(url, {
        lazyConnect: true,
        keyPrefix: options.keyPrefix ?? "",
        // A master that has become a replica needs a new connection.
        reconnectOnError: (error) => error.message.includes("READONLY")
      })
      // Callers get these as StorageError; unheard, ioredis would print each one.
      return client.on("error", () => {})
    }),
    (client) => Effect.sync(() => client.disconnect())
  )

// What ioredis's socketTimeout does, without its timer for every command.
const dropSilentLink = (client: Redis, timeout: number): Effect.Effect<void, never, Scope.Scope> => {
  let waitingAt: number | undefined
  const check = (): void => {
    const heard = client.stream?.bytesRead
    const isWaiting = client.commandQueue.length > 0
    if (isWaiting && waitingAt === heard) client.stream?.destroy()
    waitingAt = isWaiting && waitingAt !== heard ? heard : undefined
  }
  const timer = setInterval(check, Math.min(timeout, 2 ** 31 - 1)).unref()
  return Effect.addFinalizer(() => Effect.sync(() => clearInterval(timer)))
}

const ready = async (client: Client, signal: AbortSignal): Promise<void> => {
  if (client.status === "ready") return
  if (client.status === "end") throw new Error("the Redis client is closed")
  // A failure to connect says more as the client's error event, which rejects the wait below.
  if (client.status === "wait") client.connect().catch(() => {})
  await once(client, "ready", { signal })
}

// INFO, because hosted servers often deny CONFIG.
const refuseEviction = async (node: Redis): Promise<void> => {
  const info = await node.info("memory")
  const policy = /^maxmemory_policy:(\S+)/m.exec(info)?.[1] ?? "unknown"
  if (policy === "noeviction" || /^maxmemory:0\s/m.test(info)) return
  throw new Error(
    `Redis has a memory limit and maxmemory-policy ${policy}, so it may evict keys and let handlers run twice. Set the policy to noeviction, or pass allowEviction: true`
  )
}
