import { Effect, Schema } from "effect"
import * as RedisStorage from "effect-idempotency/redis"
import { afterAll, beforeAll, it } from "vitest"
import { fromRelease } from "../../support/release.js"
import { bullMq } from "../brokers/brokers.js"
import { onStage, quick, until } from "../brokers/harness.js"

let broker: Awaited<ReturnType<typeof bullMq>>
beforeAll(async () => void (broker = await bullMq()))
afterAll(() => broker?.stop())

const onRedis = () => RedisStorage.layer({ url: broker.server.url })
const newQueue = async () => broker.queueOf(await broker.declare())
type Queue = Awaited<ReturnType<typeof newQueue>>

const runSchedulerEarly = async (queue: Queue) => {
  const job = (await queue.upsertJobScheduler("report", { pattern: "0 0 29 2 *" }, { data: 1 }))!
  await job.promote()
  return job
}

const completed = (queue: Queue) => until("it is completed", async () => (await queue.getCompletedCount()) === 1)

const finishWithRelease = async (queue: Queue) => {
  const [{ layerConsumer }, redis] = [await fromRelease("0.1.0", "/bullmq"), await fromRelease("0.1.0", "/redis")]
  const { url } = broker.server
  const options = { connection: { url }, queue: queue.name, subscriber: queue.name, payload: Schema.Unknown }
  const consumer = layerConsumer(() => Effect.void, options)
  await onStage(broker, ({ open }) => open(consumer).then(() => completed(queue)), redis.layer({ url }))
}

it.for([
  ["a scheduler's job", runSchedulerEarly],
  ["a job with a long integer id", (queue: Queue) => queue.add("job", 1, { jobId: "1790000000000000001" })]
] as const)("skips %s that 0.1.0 finished, when it is delivered again", async ([, add], { expect }) => {
  const queue = await newQueue()
  const job = await add(queue)
  await finishWithRelease(queue)
  await job.retry("completed")
  await onStage(
    broker,
    async ({ consume }) => {
      const worker = await consume(queue.name)
      await completed(queue)
      expect(worker.runs).toEqual([])
    },
    onRedis()
  )
})

it("runs and retries a scheduler's job whose time slot 0.1.0 ran early", async ({ expect }) => {
  const queue = await newQueue()
  const early = await runSchedulerEarly(queue)
  await finishWithRelease(queue)
  await queue.clean(0, 0, "completed")
  expect((await runSchedulerEarly(queue)).id).toBe(early.id)
  await onStage(
    broker,
    async ({ consume }) => {
      const script = [Effect.fail("passing")]
      const worker = await consume(queue.name, () => script.shift() ?? Effect.void, quick)
      await completed(queue)
      expect(worker.runs).toHaveLength(2)
    },
    onRedis()
  )
})
