import { fork } from "node:child_process"
import { once } from "node:events"
import { describe, expect, it, onTestFinished } from "vitest"
import { startPostgres, startRedis } from "../../../scripts/servers/index.js"
import { withClients } from "../../../scripts/servers/redis.js"
import { waitUntil } from "../../../scripts/servers/server.js"
import type { Store } from "../../processes/store.js"
import { own, query, report } from "./run.js"

const rounds = 10
const keysPerRound = 100_000
const megabyte = 2 ** 20

type Size = { records: number; bytes: number }

const inMegabytes = (bytes: number) => Math.round((bytes / megabyte) * 10) / 10

/** Gives the store's size straight after each round, having checked that the worker's heap returns to its start. */
const guardMillionKeys = async (store: Store, measure?: () => Promise<Size>) => {
  const child = fork(new URL("keyMaker.ts", import.meta.url), [JSON.stringify(store)], {
    execArgv: ["--expose-gc", "--import", "tsx"]
  })
  onTestFinished(() => void child.kill("SIGKILL"))
  const ended = new AbortController()
  child.on("exit", () => ended.abort())
  const guardKeys = async (count: number): Promise<{ runs: number; heap: number }> => {
    child.send(count)
    return (await once(child, "message", { signal: ended.signal }))[0]
  }

  const start = await guardKeys(2500)
  const heaps: Array<number> = []
  const sizes: Array<Size> = []
  for (let round = 0; round < rounds; round++) {
    heaps.push((await guardKeys(keysPerRound)).heap)
    if (measure) sizes.push(await measure())
  }
  if (measure) await waitUntil("the store is empty", async () => (await measure()).records === 0)
  // The Layer stays open, and a leak of six bytes a key would show.
  let end = start
  await waitUntil("the heap is back where it began", async () => {
    end = await guardKeys(0)
    return end.heap - start.heap < 5 * megabyte
  })
  expect(end.runs - start.runs).toBe(1_000_000)

  const series = { records: sizes.map(({ records }) => records), store: sizes.map(({ bytes }) => inMegabytes(bytes)) }
  report({
    heapBefore: inMegabytes(start.heap),
    heaps: heaps.map(inMegabytes),
    heapAfter: inMegabytes(end.heap),
    ...series
  })
  return series
}

/** `roundMegabytes` is about what one round takes, so a store that kept its records would end at ten times that. */
const expectFlat = ({ records, store }: { records: Array<number>; store: Array<number> }, roundMegabytes: number) => {
  expect(Math.max(...records)).toBeLessThan(2 * keysPerRound)
  expect(Math.max(...store)).toBeLessThan(store[0]! + 2 * roundMegabytes)
}

describe("a million keys with a short retention", { timeout: 2_400_000 }, () => {
  it("leave the heap flat, memory store and all", async () => void (await guardMillionKeys({ kind: "memory" })))

  it("leave the heap and Redis flat", async () => {
    const server = await own(startRedis())
    const measure = () =>
      withClients([server], async ([client]) => ({
        records: await client!.dbsize(),
        bytes: Number(/used_memory:(\d+)/.exec(await client!.info("memory"))![1])
      }))
    expectFlat(await guardMillionKeys({ kind: "redis", url: server.url }, measure), 20)
  })

  it("leave the heap and Postgres flat", async () => {
    const { url } = await own(startPostgres())
    const measure = async () => {
      const [size] = await query(
        url,
        "SELECT count(*)::int AS records, pg_total_relation_size('idempotency_keys')::float8 AS bytes FROM idempotency_keys"
      )
      // Autovacuum would do this, but comes by only once a minute.
      await query(url, "VACUUM (TRUNCATE false) idempotency_keys")
      return size
    }
    expectFlat(await guardMillionKeys({ kind: "postgres", url, sweepInterval: "1000 millis" }, measure), 45)
  })
})
