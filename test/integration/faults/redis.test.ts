import { afterAll, describe, expect, it } from "vitest"
import {
  type RedisSentinel,
  type Server,
  startRedis,
  startRedisCluster,
  startRedisSentinel
} from "../../../scripts/servers/index.js"
import { waitForAll, withClients } from "../../../scripts/servers/redis.js"
import { endSpareWorkers } from "../../processes/crew.js"
import { only } from "../../processes/ledger.js"
import { addresses } from "../../processes/store.js"
import { own, type Run, startRun, three } from "./run.js"

afterAll(endSpareWorkers)

const send = (servers: ReadonlyArray<Server>, command: string, ...args: Array<string | number>) =>
  withClients(servers, (clients) => Promise.all(clients.map((client) => client.call(command, ...args))))

const confirmsSince = (run: Run, from: number) => only(run.ledger.read().slice(from), "confirmed").length

describe("Redis", () => {
  it("runs out of memory", async () => {
    const server = await own(startRedis())
    const run = await startRun(three({ kind: "redis", url: server.url }))
    await run.during("outage", async (from, parked) => {
      await send([server], "CONFIG", "SET", "maxmemory", 1)
      await run.storageErrors(from)

      // Full as it is, it records finished work and answers duplicates.
      await run.letGo()
      for (const { by, id, run: owner } of parked) {
        await run.waitFor("confirmed", { from, test: (line) => line.run === owner })
        const rival = run.workers.find(({ name }) => name !== by)!
        expect(await rival.ask("deliverUntilAcked", id)).toEqual({ run: owner, replayed: true })
      }
      await send([server], "CONFIG", "SET", "maxmemory", 0)
    })
    await run.finish()
  })

  it("is killed and restarted with no persistence", async () => {
    const server = await own(startRedis())
    const run = await startRun(three({ kind: "redis", url: server.url }))
    let confirmedBefore = 0
    await run.during("dataLoss", async () => {
      await server.kill()
      confirmedBefore = confirmsSince(run, 0)
      await server.restart()
    })
    const { repeats } = await run.finish({ confirmedBefore })
    // Every processed key is forgotten, and so are the claims of the moment.
    expect(repeats.lostWrite).toBeGreaterThanOrEqual(confirmedBefore)
  })
})

describe("Redis Cluster", () => {
  it("is resharded", async () => {
    const cluster = await own(startRedisCluster())
    const run = await startRun(three({ kind: "cluster", nodes: addresses(cluster.nodes) }))
    const moved = { slots: 500, keys: 0, confirmsMeanwhile: 0 }
    await run.during("outage", async (from) => {
      moved.keys = await cluster.reshard(moved.slots)
      moved.confirmsMeanwhile = confirmsSince(run, from)
    })
    await run.finish({ moved })
    expect(moved.keys).toBeGreaterThan(0)
    expect(String(await send(cluster.nodes, "INFO", "errorstats"))).toMatch(/errorstat_(MOVED|ASK)/)
  })
})

describe("Sentinel", () => {
  const suspectAfter = (group: RedisSentinel, millis: number) =>
    send(group.sentinels, "SENTINEL", "SET", group.name, "down-after-milliseconds", millis)

  const start = async () => {
    const group = await own(startRedisSentinel())
    // A master that is only slow must not be replaced before the test kills it.
    await suspectAfter(group, 120_000)
    const run = await startRun(three({ kind: "sentinel", sentinels: addresses(group.sentinels), name: group.name }))
    // Sentinel promotes no replica that has been cut off for more than ten times this long.
    const promote = () => suspectAfter(group, 4000).then(group.failover)
    return { group, run, promote }
  }

  it("fails over to a replica that keeps up", async () => {
    const { group, promote, run } = await start()
    await run.during("dataLoss", async (from) => {
      await group.master.kill()
      await run.letGo()
      await run.storageErrors(from)
      await promote()
    })
    await run.finish()
  })

  it("fails over to a replica that has fallen behind", async () => {
    const { group, promote, run } = await start()
    const lag = { millis: 0, confirms: 0 }
    await run.during("dataLoss", async (from) => {
      // The replica loses its link, and the master refuses it a new one.
      await send([group.master], "ACL", "SETUSER", "default", "-psync", "-sync")
      await send([group.master], "CLIENT", "KILL", "TYPE", "replica")
      const cutAt = performance.now()
      await waitForAll("the link is down", [group.replica], ["INFO"], (info) =>
        info.includes("master_link_status:down")
      )
      await run.waitFor("confirmed", { from: run.mark(), count: 500 })
      await group.master.kill()
      lag.millis = Math.round(performance.now() - cutAt)
      lag.confirms = confirmsSince(run, from)
      await promote()
    })
    const { repeats } = await run.finish({ lag })
    expect(repeats.lostWrite).toBeGreaterThan(0)
  })
})
