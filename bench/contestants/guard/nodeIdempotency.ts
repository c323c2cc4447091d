import { Idempotency } from "@node-idempotency/core"
import { MemoryStorageAdapter } from "@node-idempotency/storage-adapter-memory"
import { RedisStorageAdapter } from "@node-idempotency/storage-adapter-redis"
import type { Open } from "../../harness/contestant.js"
import { promiseContestant } from "../../harness/loops.js"
import { Workload } from "../../harness/workload.js"

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const redis = setting.store === "redis" ? new RedisStorageAdapter({ url: setting.url }) : undefined
  await redis?.connect()
  const create = (): Idempotency =>
    new Idempotency(redis ?? new MemoryStorageAdapter(), { inProgressStrategy: { wait: true, pollingIntervalMs: 10 } })
  let idempotency = create()
  return promiseContestant(workload, {
    call: async (order) => {
      const headers = { "idempotency-key": workload.key(order) }
      const body = workload.input(order)
      const request = body
        ? { method: "POST", path: "charge", headers, body }
        : { method: "POST", path: "charge", headers }
      const replay = await idempotency.onRequest(request)
      if (replay) return replay.body
      const receipt = await workload.handle(order)
      await idempotency.onResponse(request, { body: receipt })
      return receipt
    },
    reset: () => (idempotency = create()),
    close: async () => redis?.disconnect()
  })
}

export default open
