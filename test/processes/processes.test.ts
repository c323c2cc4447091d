import type { Storage } from "effect-idempotency"
import { afterAll, describe, expect, inject, it } from "vitest"
import { unique } from "../support/storages.js"
import { audit } from "./audit.js"
import { type Crew, endSpareWorkers, startCrew, type Worker } from "./crew.js"
import { only } from "./ledger.js"
import { messageIds } from "./messages.js"
import type { Store } from "./store.js"

const minute = 60_000
const hour = 60 * minute
// No outcome here may depend on how fast the store answers.
const options: Storage.Options = { timeout: "2 minutes" }

const stores: Array<{ name: string; fresh: () => Store }> = [
  { name: "Redis", fresh: () => ({ kind: "redis", url: inject("redisUrl"), keyPrefix: `${unique()}:` }) },
  { name: "Postgres", fresh: () => ({ kind: "postgres", url: inject("postgresUrl"), table: unique() }) }
]

/** Delivers a message until `worker` is in its handler, and leaves it there. */
const enterHandler = async (crew: Crew, worker: Worker, id: string, limits: Storage.Options = {}) => {
  await worker.ask("park")
  const delivery = worker.ask("deliver", id, { wait: "2 minutes", ...limits })
  const [parked] = await crew.waitFor("parked", { test: (line) => line.by === worker.name && line.id === id })
  return { run: parked!.run, delivery }
}

afterAll(endSpareWorkers)

describe.each(stores)("several processes on $name", { timeout: 300_000 }, ({ fresh }) => {
  const crewOf = (size: number) => {
    const store = fresh()
    return startCrew(Array.from({ length: size }, () => ({ store, options })))
  }

  it("runs each of 5,000 messages once when four processes all deliver them", async () => {
    const crew = await crewOf(4)
    // No process gets anywhere before all four have handlers running.
    await Promise.all(crew.workers.map((worker) => worker.ask("park", Infinity)))
    const consumed = Promise.all(crew.workers.map((worker) => worker.ask("consume", 5000)))
    for (const { name } of crew.workers) await crew.waitFor("parked", { test: ({ by }) => by === name })
    await Promise.all(crew.workers.map((worker) => worker.ask("letGo")))
    await consumed

    const lines = await crew.close()
    expect(audit(lines, messageIds(5000))).toEqual({ violations: [], repeats: {} })
    expect(only(lines, "effect")).toHaveLength(5000)
    expect(only(lines, "ack")).toHaveLength(20_000)
  })

  it("runs one key once when it arrives 100 times at once", async () => {
    const crew = await crewOf(4)
    const results = (await Promise.all(crew.workers.map((worker) => worker.ask("burst", "order", 25)))).flat()

    const effects = only(await crew.close(), "effect")
    expect(effects).toHaveLength(1)
    expect(results.map(({ run }) => run)).toEqual(Array(100).fill(effects[0]!.run))
    expect(results.filter(({ replayed }) => !replayed)).toHaveLength(1)
  })

  it("runs a key once more when it arrives 100 times just as its record expires", async () => {
    const crew = await crewOf(4)
    // A round counts only if its deliveries began before the expiry. A slow machine gets a longer retention.
    for (let round = 0, retention = 200, counted = 0; counted < 3; round++) {
      const id = `order-${round}`
      const first = await crew.workers[0]!.ask("deliverUntilAcked", id, { retention: `${retention} millis` })
      const results = (await Promise.all(crew.workers.map((worker) => worker.ask("burst", id, 25, first.run)))).flat()

      const effects = only(crew.ledger.read(), "effect").filter((line) => line.id === id)
      expect(effects).toHaveLength(2)
      expect(results.map(({ run }) => run)).toEqual(Array(100).fill(effects[1]!.run))
      const early = only(crew.ledger.read(), "ack").filter(({ replayed, run }) => replayed && run === first.run)
      if (new Set(early.map(({ by }) => by)).size === 4) counted++
      else retention *= 2
    }
    await crew.close()
  })

  it("handles a killed worker's message after claimTtl, whatever the retention", async () => {
    const crew = await crewOf(2)
    const [victim, survivor] = crew.workers as [Worker, Worker]
    const limits = { claimTtl: "1 second", retention: "3 days" } as const
    await enterHandler(crew, victim, "order", limits)
    await victim.kill()
    const claim = await survivor.ask("inspect", "order")
    expect(claim?.expiresAt?.getTime() ?? 0).toBeLessThanOrEqual(Date.now() + 1100)

    expect(await survivor.ask("deliverUntilAcked", "order", limits)).toMatchObject({ replayed: false })
    const record = await survivor.ask("inspect", "order")
    expect((record!.expiresAt!.getTime() - record!.since!.getTime()) / hour).toBeCloseTo(72, 1)
    // The audit also refuses a takeover that came before the claim had lapsed.
    expect(audit(await crew.close(), ["order"])).toEqual({ violations: [], repeats: { killed: 1 } })
  })

  it("moves no boundary for workers whose clocks are an hour off", async () => {
    const store = fresh()
    const crew = await startCrew([hour, -hour].map((clockOffset) => ({ store, options, clockOffset })))
    const [ahead, behind] = crew.workers as [Worker, Worker]
    expect(((await ahead.ask("wallClock")) - Date.now()) / hour).toBeCloseTo(1, 1)
    expect(((await behind.ask("wallClock")) - Date.now()) / hour).toBeCloseTo(-1, 1)

    for (const [holder, rival] of [
      [ahead, behind],
      [behind, ahead]
    ] as const) {
      const id = holder.name
      const expectExpiry = async (since: number, lifetime: number) => {
        const writtenAt = (await rival.ask("inspect", id))!.expiresAt!.getTime() - lifetime
        expect(writtenAt).toBeGreaterThan(since - minute)
        expect(writtenAt).toBeLessThan(Date.now() + minute)
      }
      const start = Date.now()
      const { delivery, run } = await enterHandler(crew, holder, id, {
        claimTtl: "10 minutes",
        retention: "20 minutes"
      })
      await expectExpiry(start, 10 * minute)
      expect(await rival.ask("deliver", id, { wait: "0 millis" })).toEqual({ error: "InFlight" })
      await holder.ask("letGo")
      expect(await delivery).toEqual({ run, replayed: false })
      await expectExpiry(start, 20 * minute)
      expect(await rival.ask("deliver", id)).toEqual({ run, replayed: true })

      const brief = await holder.ask("deliverUntilAcked", `${id}-brief`, { retention: "100 millis" })
      expect(await rival.ask("burst", `${id}-brief`, 1, brief.run)).toMatchObject([{ replayed: false }])
    }
    await crew.close()
  })

  it.each([
    { outcome: "succeed", rival: "processed" },
    { outcome: "succeed", rival: "inFlight" },
    { outcome: "fail", rival: "processed" },
    { outcome: "fail", rival: "inFlight" }
  ] as const)(
    "keeps B's $rival record when A, frozen past its claim, goes on to $outcome",
    async ({ outcome, rival }) => {
      const crew = await crewOf(2)
      const [a, b] = crew.workers as [Worker, Worker]
      const frozen = await enterHandler(crew, a, "order", { claimTtl: "300 millis" })
      a.freeze()
      const takeover = await enterHandler(crew, b, "order")
      if (rival === "processed") await Promise.all([b.ask("letGo"), takeover.delivery])
      const { expiresAt: _, ...record } = (await b.ask("inspect", "order"))!
      expect(record.state).toBe(rival)

      const released = a.ask("letGo", outcome)
      a.resume()
      await released
      // A failing handler may be stopped by its refused renewal before it gets to fail.
      const errors = outcome === "succeed" ? ["ClaimLost"] : ["ClaimLost", "HandlerFailed"]
      expect(await frozen.delivery).toEqual({ error: expect.toBeOneOf(errors) })
      expect(await b.ask("inspect", "order")).toMatchObject(record)

      await b.ask("letGo")
      expect(await takeover.delivery).toEqual({ run: takeover.run, replayed: false })
      expect(await a.ask("deliver", "order")).toEqual({ run: takeover.run, replayed: true })
      expect(audit(await crew.close(), ["order"])).toEqual({ violations: [], repeats: { frozen: 1 } })
    }
  )

  it("fails the audit when the workers do not share a store", async () => {
    const crew = await startCrew([fresh(), fresh()].map((store) => ({ store, options })))
    for (const worker of crew.workers) await worker.ask("consume", 20)

    const { repeats, violations } = audit(await crew.close(), messageIds(20))
    expect(violations).toEqual(Array(20).fill(expect.stringContaining("was confirmed, yet repeated")))
    expect(repeats).toEqual({})
  })
})
