import { Effect } from "effect"
import * as RedisStorage from "effect-idempotency/redis"
import { afterAll, beforeAll, it } from "vitest"
import { type Server, startRedis } from "../../../scripts/servers/index.js"
import { bullMq, nats, rabbitMq } from "./brokers.js"
import { counted, killMidHandler, onStage, until } from "./harness.js"

let redis: Server
beforeAll(async () => void (redis = await startRedis()))
afterAll(() => redis.stop())

// The dead worker's claim lasts the default five minutes, so the three brokers wait them out together.
it.concurrent.for([
  ["BullMQ", bullMq],
  ["JetStream", nats],
  ["a RabbitMQ quorum queue", rabbitMq]
] as const)("with default settings on %s, a killed worker's message is handled", async ([, start], { expect }) => {
  const broker = await start()
  try {
    const queue = await broker.declare()
    await broker.send(queue, "work", { id: "m-1" })
    await killMidHandler(broker, queue, redis.url)

    await onStage(
      broker,
      async ({ consume }) => {
        const worker = await consume(queue, () => Effect.void)
        await until("the message meets the dead worker's claim", () => counted("in_flight", queue) > 0)
        await broker.send(queue, "other", { id: "m-2" })
        await until("both are handled", () => worker.runs.length >= 2, 600_000)
        await worker.finish()

        expect(worker.payloads()).toEqual(["other", "work"])
        expect(await broker.deadLetters(queue)).toEqual([])
        // It asked again now and then, and did not spin.
        expect(counted("in_flight", queue)).toBeLessThan(40)
      },
      RedisStorage.layer({ url: redis.url })
    )
  } finally {
    await broker.stop()
  }
})
