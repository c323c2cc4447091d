import type { Redis } from "ioredis"
import { freePort, host, retryPortRace } from "./ports.js"
import { startRedis, waitForAll, withClients } from "./redis.js"
import { type Server, startGroup, waitUntil } from "./server.js"

export interface RedisCluster {
  /** The masters. ioredis takes them as they are: `new Cluster([...nodes])`. */
  readonly nodes: ReadonlyArray<Server>
  /**
   * Moves slots from the node that has most to the next one, while clients work, and gives the number of keys moved.
   * Run one at a time.
   */
  readonly reshard: (slotCount: number) => Promise<number>
  readonly stop: () => Promise<void>
}

const slotTotal = 16_384

const startNode = (): Promise<Server> =>
  retryPortRace(async () => startRedis({ args: ["--cluster-enabled", "yes", "--cluster-port", `${await freePort()}`] }))

const moveSlot = async (slot: number, from: Redis, to: Redis): Promise<number> => {
  const [fromId, toId] = await Promise.all([from.cluster("MYID"), to.cluster("MYID")])
  await to.cluster("SETSLOT", slot, "IMPORTING", fromId)
  await from.cluster("SETSLOT", slot, "MIGRATING", toId)
  let moved = 0
  for (;;) {
    const keys = (await from.callBuffer("CLUSTER", "GETKEYSINSLOT", slot, 100)) as Array<Buffer>
    if (keys.length === 0) break
    await from.call("MIGRATE", host, to.options.port!, "", 0, 60_000, "KEYS", ...keys)
    moved += keys.length
  }
  for (const client of [to, from]) await client.cluster("SETSLOT", slot, "NODE", toId)
  return moved
}

/** Starts a Redis Cluster of masters with no replicas. Needs Redis 7. */
export const startRedisCluster = (masters: number = 3): Promise<RedisCluster> =>
  startGroup(async (own) => {
    const nodes = await Promise.all(Array.from({ length: masters }, () => own(startNode())))
    const slots = nodes.map((): Array<number> => [])
    for (let slot = 0; slot < slotTotal; slot++) slots[Math.floor((slot * masters) / slotTotal)]!.push(slot)

    await withClients(nodes, async (clients) => {
      for (const [index, client] of clients.entries()) {
        await client.cluster("ADDSLOTS", slots[index]!)
        await client.cluster("SET-CONFIG-EPOCH", index + 1)
      }
      for (const [index, client] of clients.entries()) {
        const [, busPort] = (await client.config("GET", "cluster-port")) as [string, string]
        await clients.at(index - 1)!.call("CLUSTER", "MEET", host, nodes[index]!.port, busPort)
      }
    })
    await waitForAll("the cluster is up", nodes, ["CLUSTER", "INFO"], (info) => info.includes("cluster_state:ok"))

    const reshard = (slotCount: number): Promise<number> =>
      withClients(nodes, async (clients) => {
        const sizes = slots.map((owned) => owned.length)
        const most = Math.max(...sizes)
        // A master that loses its last slot turns into a replica.
        if (!Number.isInteger(slotCount) || slotCount < 1 || slotCount >= most) {
          throw new RangeError(`slotCount must be a whole number from 1 to ${most - 1}, not ${slotCount}`)
        }
        const from = sizes.indexOf(most)
        const to = (from + 1) % masters
        let moved = 0
        for (const slot of slots[from]!.splice(0, slotCount)) {
          moved += await moveSlot(slot, clients[from]!, clients[to]!)
          slots[to]!.push(slot)
        }
        await waitUntil("the nodes agree on the slots", async () => {
          const views = await Promise.all(clients.map((client) => client.cluster("SLOTS")))
          return new Set(views.map(String)).size === 1
        })
        return moved
      })
    return { nodes, reshard }
  })
