// Guards as many new keys as its parent asks for, with a short retention, and answers with the size of its heap.
// It needs --expose-gc.
import { Effect, ManagedRuntime, Schema } from "effect"
import { withIdempotency } from "effect-idempotency"
import { randomUUID } from "node:crypto"
import { layerOf } from "../../processes/store.js"

const runtime = ManagedRuntime.make(
  layerOf(JSON.parse(process.argv[2]!), { retention: "20 millis", timeout: "5 minutes" })
)
const lanes = 250
let runs = 0

const deliverNew = Effect.suspend(() =>
  Effect.sync(() => ++runs).pipe(withIdempotency({ name: "count", key: randomUUID(), success: Schema.Number }))
)

process.on("message", async (keys: number) => {
  const lane = Effect.replicateEffect(deliverNew, keys / lanes, { discard: true })
  await runtime.runPromise(Effect.replicateEffect(lane, lanes, { concurrency: "unbounded", discard: true }))
  gc!()
  const { arrayBuffers, heapUsed } = process.memoryUsage()
  process.send!({ runs, heap: heapUsed + arrayBuffers })
})
process.on("disconnect", () => process.exit())
