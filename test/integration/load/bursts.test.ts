// LOAD_SCALE=10 runs these at ten times the size.
import { execFile } from "node:child_process"
import { fileURLToPath } from "node:url"
import { promisify } from "node:util"
import { describe, expect, it, onTestFinished } from "vitest"
import { startPostgres, startRedis } from "../../../scripts/servers/index.js"

const scale = Number(process.env.LOAD_SCALE ?? 1)
const program = fileURLToPath(new URL("bursts.ts", import.meta.url))

describe.each([
  { store: "postgres", start: startPostgres, manyCalls: 150_000 },
  { store: "redis", start: startRedis, manyCalls: 200_000 }
])("a burst on a healthy $store", ({ manyCalls, start, store }) => {
  const play = async (burst: string, usualSize: number) => {
    const server = await start()
    onTestFinished(server.stop)
    const calls = usualSize * scale
    // A waiting call is one fiber, and a running handler a second. Nothing else may grow with the burst.
    const heapMb = 256 + Math.ceil(((burst === "closing" ? 2.5 : 1) * calls) / 128)
    // Each minor collection visits every live fiber, through a WeakMap in Effect's scheduler. This makes them rarer.
    const node = [`--max-old-space-size=${heapMb}`, "--max-semi-space-size=128", "--import=tsx", program]
    const { stdout } = await promisify(execFile)(process.execPath, [...node, burst, server.url, burst, String(calls)], {
      maxBuffer: 1 << 28
    })
    const { failures, runs, ...figures } = JSON.parse(stdout.trim().split("\n").at(-1)!)
    console.log(store, burst, JSON.stringify({ calls, heapMb, ...figures }))
    expect(failures).toEqual({})
    return runs / calls
  }

  it("records every result of 100 KB, so that the job's rerun runs nothing", async () =>
    expect(await play("largeResults", 10_000)).toBe(1))

  it("records them all even though the Layer closes first", async () => expect(await play("closing", 10_000)).toBe(1))

  it("lets a great many calls wait their turn", async () => expect(await play("manyCalls", manyCalls)).toBe(1))

  it("does not take a stall of the event loop for the store's silence", async () =>
    expect(await play("stall", 1000)).toBe(1))

  it("replays, inspects and lists many results of 1 MB", async () => expect(await play("largeReplays", 400)).toBe(1))

  it("replays one result of 1 MB to all its duplicates", async () =>
    expect(await play("oneKey", 1000)).toBe(1 / (1000 * scale)))

  if (store === "postgres") {
    it("lets transactions wait their turn", async () => expect(await play("manyTransactions", 15_000)).toBe(1))
  }
})
