import { Logger, makeWorkerUtils, run } from "graphile-worker"
import pg from "pg"
import type { Open } from "../../harness/contestant.js"
import { relayContestant } from "./drain.js"

// The settings behind the figures at https://worker.graphile.org/docs/performance
const worker = {
  concurrentJobs: 24,
  maxPoolSize: 25,
  localQueue: { size: 500 },
  completeJobBatchDelay: 0,
  failJobBatchDelay: 0
}

const jobs = "graphile_worker._private_jobs"

const open: Open = async (setting) => {
  const pgPool = new pg.Pool({ connectionString: setting.url, max: worker.maxPoolSize, idleTimeoutMillis: 0 })
  // It warns about a pool without these listeners.
  const fail = (error: Error): never => {
    throw error
  }
  pgPool.on("error", fail).on("connect", (client) => client.on("error", fail))
  const options = { pgPool, logger: new Logger(() => () => {}), preset: { worker } }
  const utils = await makeWorkerUtils(options)
  await utils.migrate()
  return relayContestant({
    fill: async (count) => {
      await utils.addJobs(Array.from({ length: count }, (_, order) => ({ identifier: "publish", payload: { order } })))
      await pgPool.query(`ANALYZE ${jobs}`)
    },
    start: async (deliver) => {
      const runner = await run({
        ...options,
        noHandleSignals: true,
        parsedCronItems: [],
        taskList: { publish: (payload) => deliver((payload as { order: number }).order) }
      })
      return async () => {
        await runner.stop()
        // The harness empties only the public schema.
        await pgPool.query(`TRUNCATE ${jobs}`)
      }
    },
    hasUnsent: async () => (await pgPool.query(`SELECT FROM ${jobs} LIMIT 1`)).rowCount === 1,
    close: async () => {
      await utils.release()
      await pgPool.end()
    }
  })
}

export default open
