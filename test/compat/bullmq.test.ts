import {
  DelayedError,
  Queue,
  RateLimitError,
  UnrecoverableError,
  WaitingChildrenError,
  WaitingError,
  Worker
} from "bullmq"
import { Redis } from "ioredis"
import { once } from "node:events"
import { expect, inject, it, onTestFinished, vi } from "vitest"
import { allowRetry, readSignal, siblingQueue, TextKeepingWorker } from "../../src/compat/bullmq.js"
import { unique } from "../support/storages.js"

const connection = { url: inject("redisUrl") }
const eventually = { timeout: 60_000 }
const json = '{"id":1790000000000000001}'

const newQueue = (options = {}) => {
  const queue = new Queue(unique(), { connection, ...options })
  onTestFinished(() => queue.close())
  return queue
}

it("stores and reads a job's JSON text unchanged", async () => {
  const [owner, name, client] = [newQueue(), unique(), new Redis(connection.url)]
  onTestFinished(() => client.disconnect())
  const queue = siblingQueue(owner, name, { connection })
  expect(await queue.getBackend().client, "forQueue must share its owner's client").toBe(
    await owner.getBackend().client
  )
  const [job] = await queue.addBulk([{ name: "job", data: json }])
  const stored = await client.hget(queue.toKey(job!.id!), "data")
  expect(stored, "Queue.addBulk must store what its Job class's asJSON gives").toBe(json)

  const worker: TextKeepingWorker = new TextKeepingWorker(name, async (each) => worker.texts.get(each), { connection })
  onTestFinished(() => worker.close())
  const [, text] = await once(worker, "completed")
  expect(text, "Worker.createJob must make the processor's job from its stored text").toBe(json)
})

it("retries a job by the options that its processor left on it, and reports that very job as failed", async () => {
  const queue = newQueue()
  await queue.add("job", 1)
  const seen = new Set<unknown>()
  const worker = new Worker(
    queue.name,
    (job) => (seen.add(job), allowRetry(job, 3_600_000), Promise.reject(new Error("no"))),
    { connection }
  )
  onTestFinished(() => worker.close())
  const [job] = await once(worker, "failed")
  expect(seen.has(job), "the failed event must carry the processor's own job").toBe(true)
  expect(await job.getState(), "Job.moveToFailed must read attempts and backoff from job.opts").toBe("delayed")
})

it("says when a Queue's connection closes, and when it is back", async () => {
  const owner = newQueue().on("error", () => {})
  await owner.waitUntilReady()
  const [closed, ready] = [vi.fn(), vi.fn()]
  owner.on("ioredis:close", closed).getBackend().on("ready", ready)
  ;(await owner.getBackend().client).disconnect(true)
  await vi.waitFor(() => expect(closed, "a Queue must emit ioredis:close").toHaveBeenCalled(), eventually)
  await vi.waitFor(() => expect(ready, "its backend must emit ready again").toHaveBeenCalled(), eventually)
})

it.each([
  [new DelayedError(), "Moved"],
  [new WaitingError(), "Moved"],
  [new WaitingChildrenError(), "Moved"],
  [new RateLimitError(), "Moved"],
  [new UnrecoverableError("no"), "GiveUp"],
  [new Error("no"), undefined]
])("knows %s by its name or message", (error, tag) => {
  expect(readSignal(error)?._tag, "BullMQ's errors must keep their names and messages").toBe(tag)
})
