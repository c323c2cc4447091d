import * as Effect from "effect/Effect"
import * as Redacted from "effect/Redacted"
import type * as Scope from "effect/Scope"
import { Cluster, Redis } from "ioredis"
import { once } from "node:events"
import { awaitedSockets } from "../../compat/ioredis.js"
import { dropWhenSilent } from "../silence.js"
import { type Client, isCluster } from "./backend.js"

const owned = <C extends Client>(make: () => C, timeout: number): Effect.Effect<C, never, Scope.Scope> =>
  Effect.gen(function* () {
    // Callers get these errors as StorageError; unheard, ioredis would print each one.
    const client = make().on("error", () => {}) as Client
    yield* Effect.addFinalizer(() => Effect.sync(() => client.disconnect()))
    // What ioredis's socketTimeout does, without its timer for every command.
    yield* dropWhenSilent(() => awaitedSockets(isCluster(client) ? client.nodes() : [client]), timeout)
    return client as C
  })

/** A connection of the Layer's own. It is replaced when it goes silent, or when its server becomes a replica. */
export const open = (
  address: string | Redacted.Redacted<string>,
  keyPrefix: string,
  timeout: number
): Effect.Effect<Redis, never, Scope.Scope> =>
  owned(() => {
    // ioredis would take anything else, an unset variable included, to mean localhost.
    const url = String(Redacted.isRedacted(address) ? Redacted.value(address) : address)
      .trim()
      .replace(/^rediss?:/i, (scheme) => scheme.toLowerCase())
    if (!url.startsWith("/") && !(/^rediss?:\/\/./.test(url) && URL.canParse(url))) {
      throw new TypeError(
        "RedisStorage.layer needs a client, or a url of the form redis://host:port, rediss://host:port or /path/to/socket"
      )
    }
    const reconnectOnError = (error: Error): boolean => error.message.includes("READONLY")
    return new Redis(url, { lazyConnect: true, keyPrefix, reconnectOnError })
  }, timeout)

/** A client for the whole cluster that `node` belongs to, in its place. Dropping a silent link makes it look for a failover. */
export const openCluster = (node: Redis, timeout: number): Effect.Effect<Cluster, never, Scope.Scope> =>
  owned(() => {
    const { host, keyPrefix = "", password, port, tls, username } = node.options
    node.disconnect()
    return new Cluster([{ host, port }], {
      lazyConnect: true,
      keyPrefix,
      // A certificate names the host, so it must not be replaced with its address.
      dnsLookup: (hostname, found) => found(null, hostname),
      redisOptions: { password, tls, username }
    })
  }, timeout)

/** Waits until the client has connected, or fails with the reason why it could not. */
export const ready = (client: Client): Effect.Effect<unknown, unknown> =>
  Effect.tryPromise(async (signal) => {
    if (client.status === "end") throw new Error("the Redis client is closed")
    // A failure to connect says more as the client's error event, which rejects the wait below.
    if (client.status === "wait") client.connect().catch(() => {})
    if (client.status !== "ready") await once(client, "ready", { signal })
  })
