import pg from "pg"
import { expect, onTestFinished } from "vitest"
import { type Server, startPostgres, startRedis } from "../../../scripts/servers/index.js"
import { withClients } from "../../../scripts/servers/redis.js"
import { audit, struckHandlers } from "../../processes/audit.js"
import type { Settings } from "../../processes/consumer.js"
import { startCrew, type Worker } from "../../processes/crew.js"
import { type FaultKind, type Line, only } from "../../processes/ledger.js"
import { messageIds } from "../../processes/messages.js"
import type { Store } from "../../processes/store.js"

/** Stops a server or a proxy when the test ends. */
export const own = async <A extends { stop: () => Promise<void> }>(starting: Promise<A>) => {
  const started = await starting
  onTestFinished(() => started.stop())
  return started
}

/** Runs SQL on a connection of its own, and gives the last statement's rows. */
export const query = async (url: string, text: string) => {
  const client = new pg.Client(url)
  await client.connect()
  try {
    return [await client.query(text)].flat().at(-1)!.rows
  } finally {
    await client.end()
  }
}

/** The two servers, set to keep what they acknowledge. `at` is the store behind a port that leads to one. */
export const durableServers = [
  {
    name: "Redis",
    start: () => own(startRedis({ appendOnly: true })),
    at: (port: number): Store => ({ kind: "redis", url: `redis://127.0.0.1:${port}` }),
    workerConnections: async (server: Server): Promise<Array<unknown>> =>
      String(await withClients([server], ([client]) => client!.client("LIST"))).match(/^id=\d+(?=.*cmd=eval)/gm) ?? []
  },
  {
    name: "Postgres",
    start: () => own(startPostgres()),
    at: (port: number): Store => ({ kind: "postgres", url: `postgres://postgres@127.0.0.1:${port}/postgres` }),
    workerConnections: async ({ url }: Server): Promise<Array<unknown>> =>
      (await query(url, "SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'worker%'")).map(({ pid }) => pid)
  }
]

/** For faults that are to outlast a claim. */
export const shortClaim = "2 seconds"

/** Prints a run's figures for docs/faults.md. */
export const report = (figures: object) =>
  console.log(`${expect.getState().currentTestName}: ${JSON.stringify(figures)}`)

const runsBetweenFaults = 500

/** Starts a worker on each store. All of them get every message, and redeliver it until it is acked. */
export const startRun = async (
  stores: ReadonlyArray<Store>,
  { options, ...settings }: Omit<Settings, "store"> = {}
) => {
  const crew = await startCrew(
    stores.map((store) => ({
      store,
      handlerMillis: 40,
      failureRate: 0.02,
      ...settings,
      options: { claimTtl: "15 seconds", timeout: "2 seconds", wait: "200 millis", ...options }
    }))
  )
  const askAll = <A>(ask: (worker: Worker) => Promise<A>) => Promise.all(crew.living().map(ask))
  const loads = new Map(crew.workers.map((worker) => [worker, worker.ask("consume", Infinity)]))

  /** Waits until work is flowing through every living worker. */
  const flow = async () => {
    const from = crew.mark()
    await crew.waitFor("finished", { from, count: runsBetweenFaults })
    for (const { name } of crew.living()) await crew.waitFor("finished", { from, test: ({ by }) => by === name })
  }

  /** Holds a handler of each worker after its effect, so that a fault cannot miss. The other handlers carry on. */
  const park = async () => {
    const from = crew.mark()
    await askAll((worker) => worker.ask("park"))
    return crew.waitFor("parked", { from, count: crew.living().length })
  }

  const letGo = () => askAll((worker) => worker.ask("letGo"))

  /** Waits until a parked run has been replaced by another. */
  const takeover = (parked: { id: string; at: number }) =>
    crew.waitFor("effect", { test: ({ at, id }) => id === parked.id && at > parked.at })

  /** Runs `fault` while handlers are in flight. It gets the ledger's position and the parked runs. */
  const during = async (
    kind: FaultKind,
    fault: (from: number, parked: Awaited<ReturnType<typeof park>>) => Promise<unknown>,
    victim?: Worker
  ) => {
    await flow()
    const parked = await park()
    crew.ledger.append({ type: "fault", kind, victim: victim?.name })
    await fault(crew.mark(), parked)
    crew.ledger.append({ type: "healed" })
    await letGo()
  }

  /** Waits until every living worker has had a delivery refused for want of storage. */
  const storageErrors = async (from: number) => {
    for (const { name } of crew.living()) {
      await crew.waitFor("nack", { from, test: ({ by, error }) => by === name && error === "StorageError" })
    }
  }

  /** Sees the workers recover, then delivers every message once more, which shows up any record that was lost. */
  const drain = async () => {
    await flow()
    await askAll((worker) => worker.ask("windDown"))
    await askAll((worker) => loads.get(worker)!)
    const ids = only(crew.ledger.read(), "effect").map(({ id }) => Number(id.slice(2)))
    const count = ids.reduce((most, index) => Math.max(most, index + 1), 0)
    await askAll((worker) => worker.ask("consume", count))
    const lines = await crew.close()
    const struck = struckHandlers(lines)
    expect(struck).not.toHaveLength(0)
    expect(struck).not.toContain(0)
    return { lines, ids: messageIds(count), figures: figuresOf(lines, count, struck) }
  }

  /** Drains the run, and fails it on anything that the promise does not allow. Gives the repeats that it does allow. */
  const finish = async (more: object = {}) => {
    const { figures, ids, lines } = await drain()
    const { repeats, violations } = audit(lines, ids)
    report({ ...figures, repeats, ...more })
    expect(violations).toEqual([])
    return { lines, repeats }
  }

  return { ...crew, flow, park, letGo, takeover, during, storageErrors, drain, finish }
}

const figuresOf = (lines: ReadonlyArray<Line>, messages: number, struck: Array<number>) => {
  const errors: Record<string, number> = {}
  for (const { error } of only(lines, "nack")) errors[error] = (errors[error] ?? 0) + 1
  return { messages, faults: struck.length, struck: struck.reduce((a, b) => a + b), errors }
}

export type Run = Awaited<ReturnType<typeof startRun>>

export const three = (store: Store) => [store, store, store]
