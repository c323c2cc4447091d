// A worker whose handler never ends: node doomedWorker.ts <broker> <its url> <queue> <redis url> [options as JSON]
import { Effect, Layer } from "effect"
import * as RedisStorage from "effect-idempotency/redis"
import { consumers } from "./consumers.js"

const [broker, url, queue, redisUrl, options = "{}"] = process.argv.slice(2) as [
  keyof typeof consumers,
  string,
  string,
  string
]

const handler = () =>
  Effect.zipRight(
    Effect.sync(() => process.send!("started")),
    Effect.never
  )
const worker = Layer.provide(
  consumers[broker](url, queue, handler, JSON.parse(options)),
  RedisStorage.layer({ url: redisUrl })
)

process.on("disconnect", () => process.exit(1))
await Effect.runPromise(Layer.launch(worker) as Effect.Effect<never>)
