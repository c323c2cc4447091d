import {
  IdempotencyManager,
  InMemoryIdempotencyStore,
  PostgresIdempotencyStore,
  RedisIdempotencyStore
} from "steadykey"
import type { IdempotencyStore } from "steadykey"
import type { Open, Setting } from "../../harness/contestant.js"
import { promiseContestant } from "../../harness/loops.js"
import { Workload } from "../../harness/workload.js"
import { connectRedis, openPool } from "../clients.js"

interface Backend {
  readonly store: () => IdempotencyStore
  readonly close: () => Promise<unknown>
}

const backendOf = async (setting: Setting): Promise<Backend> => {
  if (setting.store === "memory") return { store: () => new InMemoryIdempotencyStore(), close: async () => {} }
  if (setting.store === "postgres") {
    const pool = openPool(setting)
    const store = new PostgresIdempotencyStore(pool)
    await store.get("the table is ready")
    return { store: () => store, close: () => pool.end() }
  }
  const client = await connectRedis(setting)
  return { store: () => new RedisIdempotencyStore(client), close: () => client.close() }
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const { store, close } = await backendOf(setting)
  // With a TTL, as in its README: without one, each confirm on Redis costs another command.
  const create = (): IdempotencyManager =>
    new IdempotencyManager(store(), { keyPrefix: "charge", defaultTtlSeconds: 86_400 })
  let manager = create()
  return promiseContestant(workload, {
    call: async (order) => {
      const options = { idempotencyKey: workload.key(order), pollIntervalMs: 10 }
      return (await manager.execute(workload.input(order) ?? null, () => workload.handle(order), options)).value
    },
    reset: () => (manager = create()),
    close
  })
}

export default open
