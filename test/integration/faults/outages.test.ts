import { afterAll, describe, expect, it } from "vitest"
import { startProxy } from "../../../scripts/servers/index.js"
import { waitUntil } from "../../../scripts/servers/server.js"
import { endSpareWorkers } from "../../processes/crew.js"
import { durableServers, own, shortClaim, startRun, three } from "./run.js"

afterAll(endSpareWorkers)

// Letting go during a fault makes the parked handlers confirm into it.
describe.each(durableServers)("$name", ({ at, start, workerConnections }) => {
  it("is killed and restarted", async () => {
    const server = await start()
    const run = await startRun(three(at(server.port)))
    for (let round = 0; round < 2; round++) {
      await run.during("outage", async (from) => {
        await server.kill()
        await run.letGo()
        await run.storageErrors(from)
        await server.restart()
      })
    }
    await run.finish()
  })

  it("has its connections cut and its replies lost", async () => {
    const server = await start()
    const proxy = await own(startProxy(server.port))
    const run = await startRun(three(at(proxy.port)))
    for (const strike of Array.from({ length: 3 }, () => [proxy.cut, proxy.dropNextReply]).flat()) {
      await run.during("outage", async () => {
        const before = await workerConnections(server)
        strike()
        await run.letGo()
        await waitUntil("a connection has ended", async () => {
          const after = await workerConnections(server)
          return before.some((connection) => !after.includes(connection))
        })
      })
    }
    await run.finish()
  })

  it("is black-holed for longer than the timeout", async () => {
    const proxy = await own(startProxy((await start()).port))
    const run = await startRun(three(at(proxy.port)))
    await run.during("outage", async (from) => {
      proxy.blackHole()
      await run.letGo()
      await run.storageErrors(from)
      proxy.restore()
    })
    await run.finish()
  })

  it("is black-holed for one worker, past its claims", async () => {
    const server = await start()
    const proxy = await own(startProxy(server.port))
    const run = await startRun(
      [proxy, server, server].map(({ port }) => at(port)),
      { options: { claimTtl: shortClaim } }
    )
    const victim = run.workers[0]!
    await run.during(
      "outage",
      async (_, parked) => {
        proxy.blackHole()
        await run.letGo()
        await run.takeover(parked.find(({ by }) => by === victim.name)!)
        proxy.restore()
      },
      victim
    )
    const { repeats } = await run.finish()
    expect(repeats.outage).toBeGreaterThanOrEqual(1)
  })
})
