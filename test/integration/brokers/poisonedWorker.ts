// A worker that the message "killer" kills: node poisonedWorker.ts <broker> <its url> <queue> <redis url, or ""> <options>
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Logger from "effect/Logger"
import * as MemoryStorage from "effect-idempotency/memory"
import * as RedisStorage from "effect-idempotency/redis"
import { consumers, type Handler } from "./consumers.js"

const [broker, url, queue, redisUrl, options] = process.argv.slice(2) as [
  keyof typeof consumers,
  string,
  string,
  string,
  string
]

// A bystander is slower than the killer, so it finishes only if it is kept apart.
const handler: Handler = ({ payload }) =>
  payload === "killer"
    ? Effect.sync(() => void process.kill(process.pid, "SIGKILL"))
    : Effect.map(Effect.sleep("300 millis"), () => void process.send!(payload as string))

const storage = redisUrl === "" ? MemoryStorage.layer() : RedisStorage.layer({ url: redisUrl, timeout: "60 seconds" })
const worker = Layer.provide(
  consumers[broker](url, queue, handler, JSON.parse(options)),
  Layer.merge(storage, Logger.remove(Logger.defaultLogger))
)

process.on("disconnect", () => process.exit(1))
await Effect.runPromise(Layer.launch(worker) as Effect.Effect<never>)
