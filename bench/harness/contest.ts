import { cpus, totalmem } from "node:os"
import { join } from "node:path"
import type { Phase, Sample } from "./contestant.js"
import { expectCount } from "./contestant.js"
import type { Remote } from "./remote.js"
import { openRemote } from "./remote.js"
import type { Figure, Result, Standing } from "./results.js"
import { median } from "./results.js"
import type { Entry, Scenario } from "./scenario.js"
import type { StartStore, Store } from "./stores.js"

export interface Method {
  readonly worker: string
  readonly rounds: number
  readonly seconds: number
  readonly quick: boolean
  /** A directory for CPU profiles of our contestants. */
  readonly profiles: string | undefined
  readonly storeOf: (start: StartStore) => Promise<Store>
  readonly progress: (step: string) => void
}

interface Reading extends Pick<Sample, "p50" | "p99"> {
  readonly row: string
  readonly value: number
}

interface Runner {
  readonly entry: Entry
  readonly store: Store
  readonly readings: Array<Reading>
  remote?: Remote
  void?: string
}

const longestWarmUpMillis = 3000

const machine = `${cpus().length} x ${cpus()[0]?.model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.versions.node}`

const slug = (text: string): string => text.replace(/\W+/g, "-").replace(/-$/, "")

const figureOf = (readings: ReadonlyArray<Reading>): Figure => {
  const values = readings.map(({ value }) => value)
  const latency = (name: "p50" | "p99"): number | undefined => {
    const all = readings.flatMap((reading) => reading[name] ?? [])
    return all.length === 0 ? undefined : median(all)
  }
  const [min, max] = [Math.min(...values), Math.max(...values)]
  return { median: median(values), min, max, p50: latency("p50"), p99: latency("p99") }
}

const standingOf = ({ entry, readings, void: reason }: Runner, rows: ReadonlyArray<string>): Standing => ({
  name: entry.name,
  role: entry.role,
  void: reason,
  figures: Object.fromEntries(
    reason === undefined ? rows.map((row) => [row, figureOf(readings.filter((reading) => reading.row === row))]) : []
  )
})

/** Runs one scenario: a warm-up, then rounds in which the contestants take turns. */
export const contest = async (scenario: Scenario, method: Method): Promise<Result> => {
  const phases: ReadonlyArray<Phase> = scenario.phases ?? ["first", "duplicate"]
  const seconds = method.seconds * (scenario.stretch ?? 1)
  const runners: Array<Runner> = []
  for (const entry of scenario.entries) {
    runners.push({ entry, store: await method.storeOf(entry.store ?? scenario.store), readings: [] })
  }

  /** Whatever goes wrong voids that contestant, and the others go on. */
  const attempt = async (runner: Runner, step: () => Promise<unknown>): Promise<void> => {
    if (runner.void !== undefined) return
    try {
      await step()
    } catch (error) {
      runner.void = error instanceof Error ? error.message : String(error)
      await runner.remote?.close().catch(() => {})
    }
  }

  const inTurn = async (
    label: string,
    first: number,
    step: (runner: Runner, remote: Remote) => Promise<unknown>
  ): Promise<void> => {
    const split = first % runners.length
    for (const runner of [...runners.slice(split), ...runners.slice(0, split)]) {
      method.progress(`${label}: ${runner.entry.name}`)
      await attempt(runner, async () => runner.remote && step(runner, runner.remote))
    }
  }

  const round = async ({ entry, store }: Runner, remote: Remote, measured: boolean): Promise<Array<Reading>> => {
    if (scenario.fill === undefined) await store.empty()
    const readings: Array<Reading> = []
    for (const phase of phases) {
      const profile =
        method.profiles === undefined || !measured || entry.role !== "ours"
          ? undefined
          : join(method.profiles, `${slug(`${scenario.id} ${entry.name} ${phase}`)}.cpuprofile`)
      const sample = await remote.run(phase, { seconds: measured ? seconds : Math.min(seconds / 2, 0.5) }, profile)
      readings.push({ ...sample, row: phase, value: sample.calls / sample.seconds })
    }
    return readings
  }

  /** Short rounds until the rate stops climbing: the more code a contestant has, the longer V8 takes to optimise it. */
  const warmUp = async (runner: Runner, remote: Remote): Promise<void> => {
    const deadline = performance.now() + (method.quick ? 0 : longestWarmUpMillis)
    let [best, roundsWithoutGain] = [0, 0]
    do {
      const rate = (await round(runner, remote, false))[0]?.value ?? 0
      roundsWithoutGain = rate > best * 1.1 ? 0 : roundsWithoutGain + 1
      best = Math.max(best, rate)
    } while (roundsWithoutGain < 2 && performance.now() < deadline)
  }

  method.progress("starting")
  await Promise.all(
    runners.map((runner) =>
      attempt(runner, async () => {
        const { entry, store } = runner
        const setting = {
          ...scenario.work,
          ...entry.work,
          store: store.kind,
          url: store.url,
          brokerUrl: store.brokerUrl
        }
        runner.remote = await openRemote(method.worker, entry.module, setting)
      })
    )
  )

  const { weigh, fill } = scenario
  if (weigh) {
    const keys = method.quick ? weigh.keys / 10 : weigh.keys
    await inTurn("storing", 0, async ({ store, readings }, remote) => {
      await store.empty()
      const { calls } = await remote.run("first", { seconds: 100, calls: keys })
      expectCount("keys stored", calls, keys)
      for (const [row, bytes] of Object.entries(await weigh.bytes(store))) readings.push({ row, value: bytes / keys })
    })
  } else {
    await inTurn("warm-up", 0, warmUp)
    if (fill) {
      await inTurn("filling", 0, ({ store, entry }) => fill(store, entry, method.quick))
      await inTurn("warm-up", 0, warmUp)
    }
    for (let index = 1; index <= method.rounds; index++) {
      await inTurn(`round ${index}/${method.rounds}`, index, async (runner, remote) =>
        runner.readings.push(...(await round(runner, remote, true)))
      )
    }
  }
  await inTurn("closing", 0, (_, remote) => remote.close())

  const rows = weigh ? [...new Set(runners.flatMap(({ readings }) => readings.map(({ row }) => row)))] : phases
  return {
    id: scenario.id,
    title: scenario.title,
    unit: weigh ? "bytes per key" : "per second",
    rows,
    standings: runners.map((runner) => standingOf(runner, rows)),
    comparisons:
      scenario.comparisons ?? scenario.entries.filter(({ role }) => role === "ours").map(({ name }) => ({ of: name })),
    method: {
      date: new Date().toISOString().slice(0, 10),
      machine,
      servers: [...new Set(runners.map(({ store }) => store.description))].join("; "),
      rounds: weigh ? 1 : method.rounds,
      seconds
    }
  }
}
