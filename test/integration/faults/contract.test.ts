import { Layer } from "effect"
import { storageContract } from "effect-idempotency/testing"
import { beforeAll, describe, it } from "vitest"
import { startPgBouncer, startPostgres, startRedisCluster, startRedisSentinel } from "../../../scripts/servers/index.js"
import { withClients } from "../../../scripts/servers/redis.js"
import { startGroup } from "../../../scripts/servers/server.js"
import { layerOf, type Store } from "../../processes/store.js"

const topologies: Array<{ name: string; start: () => Promise<{ store: Store; stop: () => Promise<void> }> }> = [
  {
    name: "Redis Cluster",
    start: async () => {
      const { nodes, stop } = await startRedisCluster()
      return { store: { kind: "cluster", nodes, keyPrefix: "app:" }, stop }
    }
  },
  {
    name: "Sentinel",
    start: async () => {
      const { name, sentinels, stop } = await startRedisSentinel()
      // A master that is only slow must not be replaced.
      await withClients(sentinels, (clients) =>
        Promise.all(clients.map((client) => client.call("SENTINEL", "SET", name, "down-after-milliseconds", 600_000)))
      )
      return { store: { kind: "sentinel", sentinels, name }, stop }
    }
  },
  {
    name: "PgBouncer in transaction mode",
    start: () =>
      startGroup(async (own) => {
        const { url } = await own(startPgBouncer(await own(startPostgres()), { poolSize: 2 }))
        return { store: { kind: "postgres", url, poolSize: 1 } }
      })
  }
]

describe.each(topologies)("the storage contract on $name", ({ start }) => {
  let store: Store
  beforeAll(async () => {
    const started = await start()
    store = started.store
    return started.stop
  })

  for (const { name, run } of storageContract(Layer.suspend(() => layerOf(store, { timeout: "2 minutes" }))))
    it(name, run)
})
