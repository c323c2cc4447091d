// Publishes, consumes, and closes when its parent disconnects: node closingWorker.ts <broker> <its url> <queue>
import { Effect, Layer } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import { Publisher } from "effect-idempotency/outbox"
import { once } from "node:events"
import { consumers, publishers } from "./consumers.js"

const [broker, url, queue] = process.argv.slice(2) as [keyof typeof consumers, string, string]

const started = Effect.unsafeMakeLatch()
const consumer = consumers[broker](url, queue, () => Effect.zipRight(started.open, Effect.never), {
  grace: "50 millis"
})
const layer = Layer.provide(Layer.merge(consumer, publishers[broker](url)), MemoryStorage.layer())

const main = Effect.gen(function* () {
  yield* (yield* Publisher).publish([{ id: "m", topic: queue, body: '{"id":"m","payload":1}' }])
  yield* started.await
  process.send!("started")
  yield* Effect.promise(() => once(process, "disconnect"))
})
await Effect.runPromise(Effect.provide(main, layer) as Effect.Effect<void>)
