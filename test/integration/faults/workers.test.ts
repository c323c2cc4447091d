import { afterAll, describe, expect, it } from "vitest"
import { endSpareWorkers } from "../../processes/crew.js"
import { type Line, only } from "../../processes/ledger.js"
import { durableServers, shortClaim, startRun, three } from "./run.js"

afterAll(endSpareWorkers)

// The other workers' parked handlers outlast their claims too, and only renewal keeps them from being repeated. On an
// overloaded machine the audit alone could put a missing renewal down to a stall.
const renewedWhileParked = (lines: ReadonlyArray<Line>) =>
  only(lines, "parked").some(({ at, run }) =>
    only(lines, "claimed").some((claim) => claim.run === run && claim.sent > at)
  )

describe.each(durableServers)("workers on $name", ({ at, start }) => {
  it("are frozen with SIGSTOP past their claims", async () => {
    const run = await startRun(three(at((await start()).port)), { options: { claimTtl: shortClaim } })
    for (const victim of run.workers.slice(0, 2)) {
      await run.flow()
      const parked = (await run.park()).find(({ by }) => by === victim.name)!
      victim.freeze()
      await run.takeover(parked)
      victim.resume()
      await run.letGo()
    }
    const { lines, repeats } = await run.finish()
    expect(renewedWhileParked(lines)).toBe(true)
    expect(repeats.frozen).toBeGreaterThan(0)
  })

  it("are killed with SIGKILL", async () => {
    const store = at((await start()).port)
    const run = await startRun([store, ...three(store)], { options: { claimTtl: shortClaim } })
    for (const victim of run.workers.slice(0, 2)) {
      await run.flow()
      const parked = (await run.park()).find(({ by }) => by === victim.name)!
      await victim.kill()
      await run.takeover(parked)
      await run.letGo()
    }
    const { lines, repeats } = await run.finish()
    expect(renewedWhileParked(lines)).toBe(true)
    expect(repeats.killed).toBeGreaterThan(0)
  })
})
