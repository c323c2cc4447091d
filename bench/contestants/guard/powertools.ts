// Only the cache persistence layer is imported, and no AWS SDK is installed.
import { IdempotencyConfig, makeIdempotent } from "@aws-lambda-powertools/idempotency"
import { CachePersistenceLayer } from "@aws-lambda-powertools/idempotency/cache"
import type { CacheClient } from "@aws-lambda-powertools/idempotency/cache/types"
import type { Open } from "../../harness/contestant.js"
import { promiseContestant } from "../../harness/loops.js"
import { replayedKeys, Workload } from "../../harness/workload.js"
import { connectRedis } from "../clients.js"

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const client = await connectRedis(setting)

  const create = (): ((key: string, order: number) => Promise<unknown>) => {
    const config = new IdempotencyConfig({
      useLocalCache: setting.variant === "local-cache",
      maxLocalCacheSize: 2 * replayedKeys
    })
    // Without a Lambda context it logs a warning for every call.
    const context = { getRemainingTimeInMillis: () => 300_000 }
    config.registerLambdaContext(context as Parameters<typeof config.registerLambdaContext>[0])
    const persistenceStore = new CachePersistenceLayer({ client: client as CacheClient })
    // The key is the whole first argument, which spares it a JMESPath search.
    return makeIdempotent((_key: string, order: number) => workload.handle(order), {
      persistenceStore,
      config,
      keyPrefix: "charge"
    })
  }
  let charge = create()
  return promiseContestant(workload, {
    call: (order) => charge(workload.key(order), order),
    reset: () => (charge = create()),
    close: () => client.close()
  })
}

export default open
