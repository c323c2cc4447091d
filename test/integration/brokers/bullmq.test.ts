import { DelayedError, Job, RateLimitError, UnrecoverableError, WaitingChildrenError, WaitingError } from "bullmq"
import { Duration, Effect, Schema } from "effect"
import { InFlight } from "effect-idempotency"
import * as BullMq from "effect-idempotency/bullmq"
import * as RedisStorage from "effect-idempotency/redis"
import { Redis } from "ioredis"
import { describe, it, vi } from "vitest"
import { bullMq } from "./brokers.js"
import { consumerContract } from "./consumerContract.js"
import type { Handler } from "./consumers.js"
import { counted, encoded, killMidHandler, onStage, until } from "./harness.js"
import { publisherContract, queuesNoRetries } from "./publisherContract.js"
import { survivesRestart } from "./restart.js"
import { shareServers } from "./servers.js"

const { broker, postgres } = shareServers(bullMq)

consumerContract(broker, postgres)
// Adding a job makes its queue.
publisherContract(broker, postgres, { hasRoutes: false })

describe.concurrent("BullMQ", () => {
  const fresh = async () => broker().queueOf(await broker().declare())

  it("runs nothing for a finished job that is retried, and the job's result says why", ({ expect }) =>
    onStage(broker(), async ({ consume, run }) => {
      const queue = await fresh()
      const job = await queue.add("job", 1)
      const worker = await consume(queue.name)
      const result = async () => (await queue.getJob(job.id!))!.returnvalue
      await until("it is completed", result)
      const key = `idempotency:queue:${queue.name}:bull/${queue.name}:1@${job.timestamp}`
      expect(await result()).toEqual({ key, skipped: false })

      await job.retry("completed")
      await until("it is completed again", result)
      expect(await result()).toEqual({ key, skipped: true })
      expect(worker.runs).toHaveLength(1)
      expect(await run(worker.layer.inspect("1"))).toMatchObject([{ key, state: "processed" }])
    }))

  it("runs job 1 of two queues, and job 1 again after an obliterate", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const [first, second] = [await fresh(), await fresh()]
      for (const [n, queue] of [first, second, first].entries()) {
        // Two queues can issue their ids within one millisecond.
        expect((await queue.add("job", n, n < 2 ? { timestamp: 1e12 } : {})).id).toBe("1")
        const worker = await consume(queue.name, undefined, { subscriber: "all" })
        await until("it is completed", async () => (await queue.getCompletedCount()) === 1)
        await worker.close()
        expect(worker.payloads()).toEqual([n])
        await queue.obliterate()
      }
    }))

  it("skips a custom id that is added again after BullMQ has removed its job", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const queue = await fresh()
      const worker = await consume(queue.name)
      for (const _ of [1, 2]) {
        await queue.add("job", 1, { jobId: "order-1", removeOnComplete: true })
        await until("it is gone", async () => (await queue.getJob("order-1")) === undefined)
      }
      expect([worker.runs.length, counted("replays", queue.name)]).toEqual([1, 1])
    }))

  it("skips a long integer id that is added again, like any other id of the producer's", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const [queue, jobId] = [await fresh(), "1790000000000000001"]
      const worker = await consume(queue.name)
      for (const _ of [1, 2]) {
        await queue.add("job", 1, { jobId, removeOnComplete: true })
        await until("it is gone", async () => (await queue.getJob(jobId)) === undefined)
      }
      expect(worker.runs.map(({ id }) => id)).toEqual([jobId])
    }))

  it("runs a scheduler's job that is made again after an early run, and finds both records", ({ expect }) =>
    onStage(broker(), async ({ consume, run }) => {
      const queue = await fresh()
      const worker = await consume(queue.name)
      const ids = new Set<string>()
      for (const data of ["early", "scheduled"]) {
        const template = { data, opts: { removeOnComplete: true } }
        const job = (await queue.upsertJobScheduler("report", { pattern: "0 0 29 2 *" }, template))!
        ids.add(job.id!)
        await job.promote()
        await until("it is gone", async () => (await queue.getJob(job.id!)) === undefined)
      }
      expect([ids.size, worker.payloads()]).toEqual([1, ["early", "scheduled"]])
      expect(await run(worker.layer.inspect([...ids][0]!))).toHaveLength(2)
    }))

  const endings = {
    "a failure": Effect.fail,
    "a defect": Effect.die,
    "a rejected promise": (error: Error) => Effect.tryPromise(() => Promise.reject(error))
  }
  const moves = {
    DelayedError: (job: Job) => job.moveToDelayed(Date.now() + 10, job.token).then(() => new DelayedError()),
    WaitingError: (job: Job) => job.moveToWait(job.token).then(() => new WaitingError()),
    RateLimitError: (job: Job) =>
      broker()
        .queueOf(job.queueName)
        .rateLimit(10)
        .then(() => new RateLimitError()),
    WaitingChildrenError: async (job: Job) => {
      const children = await fresh()
      const child = await children.add("child", 1, { parent: { id: job.id!, queue: job.queueQualifiedName } })
      await job.moveToWaitingChildren(job.token!)
      await child.remove()
      return new WaitingChildrenError()
    }
  }

  describe.for(Object.entries(endings))("a handler that ends with BullMQ's own error, as %s", ([, end]) => {
    it.for(Object.entries(moves))("runs again, with no failure and nothing stored: %s", ([, move], { expect }) =>
      onStage(broker(), async ({ consume, logs }) => {
        const queue = await fresh()
        await queue.add("job", 1, { jobId: "j", attempts: 1 })
        let runs = 0
        const handler: Handler = ({ raw }) =>
          ++runs > 1
            ? Effect.void
            : Effect.flatMap(
                Effect.promise(() => move(raw as Job)),
                end
              )
        await consume(queue.name, handler, { failure: Schema.Unknown })
        await until("it is completed or blamed", async () => logs.length + (await queue.getCompletedCount()) > 0)
        expect([runs, logs, counted("dead_letters", queue.name)]).toEqual([2, [], 0])
      })
    )

    it.for([undefined, Schema.Unknown])(
      "fails at once, and can be retried: UnrecoverableError (%#)",
      (failure, { expect }) =>
        onStage(broker(), async ({ consume, dead }) => {
          const queue = await fresh()
          const job = await queue.add("job", 1, { attempts: 2, backoff: 1 })
          let isBroken = true
          const handler = () => (isBroken ? end(new UnrecoverableError("no such account")) : Effect.void)
          const worker = await consume(queue.name, handler, { failure })
          expect([await dead(queue.name), worker.runs.length]).toEqual([[{ body: "1", reason: "no such account" }], 1])
          isBroken = false
          await job.retry()
          await worker.finish()
          expect(worker.runs).toHaveLength(2)
        })
    )
  })

  it("drops a repeat of one outbox row, and blames only the body that is not JSON", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const [topic, publish] = [await broker().declare(), await publisher()]
      const rows = ["1-a", "1-a", "2-a"].map((dedupeId) => ({ ...encoded(topic, "m"), dedupeId }))
      const outcomes = await publish(...rows, { id: "bad", topic, body: "{" })
      expect(outcomes).toMatchObject(["confirmed", "confirmed", "confirmed", { _tag: "Unsendable" }])
      expect(await broker().pending(topic)).toBe(2)
    }))

  it("says in a waiting job's log why it waits, ever more rarely, and outlives a failed write", ({
    expect,
    onTestFinished
  }) =>
    onStage(broker(), async ({ consume }) => {
      const queue = await fresh()
      const { log } = Job.prototype
      const spy = vi.spyOn(Job.prototype, "log").mockImplementation(function (this: Job, row) {
        return this.queueName === queue.name && row.includes("(wait 2)")
          ? Promise.reject(new Error("full"))
          : log.call(this, row)
      })
      onTestFinished(() => spy.mockRestore())
      await queue.add("job", 1, { jobId: "o-1", attempts: 1 })
      let waits = 0
      const inFlight = new InFlight({ key: "inner", retryAfter: Duration.zero })
      await consume(queue.name, () => (++waits <= 5 ? Effect.fail(inFlight) : Effect.void))
      await until("it is completed", async () => (await queue.getCompletedCount()) === 1)
      const { logs } = await queue.getJobLogs("o-1")
      expect(logs.map((row) => /\(wait (\d+)\).*Another run holds/.exec(row)?.[1])).toEqual(["1", "4"])
    }))

  it("follows a job's own attempts and backoff", ({ expect }) =>
    onStage(broker(), async ({ consume, dead }) => {
      const queue = await fresh()
      await queue.add("job", 1, { attempts: 2, backoff: { type: "fixed", delay: 10 } })
      const worker = await consume(queue.name, () => Effect.fail("no"), { minBackoff: "1 hour" })
      expect((await dead(queue.name))[0]!.reason).toBe("Attempt 2 of 2 failed: Error: no")
      expect(worker.runs).toHaveLength(2)
    }))

  it("forgets the crashes of a job that BullMQ itself fails", ({ expect }) => {
    const { url } = broker().server
    return onStage(
      broker(),
      async ({ consume }) => {
        const queue = await fresh()
        const marks = () => broker().connection.keys(`idempotency:lost:${queue.name}:*`)
        await queue.add("job", 1)
        const brisk = { claimTtl: "1 second", worker: { lockDuration: 2000, stalledInterval: 500 } }
        for (const _ of [1, 2]) await killMidHandler(broker(), queue.name, url, brisk)
        expect(await marks()).not.toEqual([])
        const worker = await consume(queue.name, undefined, { worker: { stalledInterval: 500, maxStalledCount: 1 } })
        await until("it has failed", async () => (await queue.getFailedCount()) === 1)
        await until("its marks are gone", async () => (await marks()).length === 0, 30_000)
        expect(worker.runs).toEqual([])
      },
      RedisStorage.layer({ url, timeout: "60 seconds" })
    )
  })

  it("handles a job whose worker was killed twice, which BullMQ's own default would fail", ({ expect }) => {
    const { url } = broker().server
    return onStage(
      broker(),
      async ({ consume }) => {
        const queue = await fresh()
        await queue.add("job", 1)
        const brisk = { claimTtl: "1 second", worker: { lockDuration: 2000, stalledInterval: 500 } }
        for (const _ of [1, 2]) await killMidHandler(broker(), queue.name, url, brisk)
        const worker = await consume(queue.name, undefined, { worker: { stalledInterval: 500 } })
        await worker.ran(1)
        await worker.finish()
        expect((await queue.getJob("1"))!.stalledCounter).toBeGreaterThanOrEqual(2)
        expect(await queue.getFailedCount()).toBe(0)
      },
      RedisStorage.layer({ url, timeout: "60 seconds" })
    )
  })

  it("finds an envelope's record by its job's id", ({ expect }) =>
    onStage(broker(), async ({ consume, publisher, run }) => {
      const queue = await fresh()
      await (
        await publisher()
      )(encoded(queue.name, "order:1", 1, { source: "shop" }))
      const worker = await consume(queue.name)
      await worker.ran(1)
      await worker.finish()
      const [job] = await queue.getCompleted()
      expect(job!.id).toBe("order%3A1@shop")
      expect(await run(worker.layer.inspect(job!.id!))).toMatchObject([{ key: job!.returnvalue.key }])
    }))

  // commandTimeout rejects a command, but leaves it in the client's queue.
  it.for([{}, { commandTimeout: 50 }])(
    "queues no retries on a client of the caller's with %o",
    (options, { onTestFinished }) =>
      onStage(broker(), (stage) =>
        queuesNoRetries(broker(), stage, (url) => {
          const connection = new Redis(url, options).on("error", () => {})
          onTestFinished(() => connection.disconnect())
          return BullMq.layerPublisher({ connection })
        })
      )
  )

  it("adds no listeners to a client of the caller's in an outage", ({ expect, onTestFinished }) =>
    onStage(broker(), async ({ proxy, publisher }) => {
      const [queue, link] = [await broker().declare(), await proxy()]
      const connection = new Redis(link.url, { maxRetriesPerRequest: null, retryStrategy: () => 10 })
      onTestFinished(() => connection.disconnect())
      connection.on("error", () => {})
      link.refuse()
      const publish = await publisher(BullMq.layerPublisher({ connection }))
      const listenersAfter = async (sends: number) => {
        for (let n = 0; n < sends; n++) await publish.briefly(encoded(queue, "m"))
        return connection.listenerCount("ready") + connection.listenerCount("end")
      }
      for (const _ of ["from the start", "later"]) {
        link.refuse()
        const first = await listenersAfter(2)
        expect(await listenersAfter(10)).toBeLessThanOrEqual(first + 1)
        link.restore()
        await until("it is sent", async () => (await publish(encoded(queue, "m")).catch(() => []))[0] === "confirmed")
      }
    }))

  it("publishes to any number of topics over one connection", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const [name, { url }] = [await broker().declare(), broker().server]
      const publish = await publisher(BullMq.layerPublisher({ connection: { url, connectionName: name } }))
      const outcomes = await publish(...Array.from({ length: 300 }, (_, n) => encoded(`${name}-${n}`, "m")))
      expect(new Set(outcomes)).toEqual(new Set(["confirmed"]))
      const clients = String(await broker().connection.client("LIST"))
      expect(clients.split(`name=${name} `).length - 1).toBe(1)
      for (const n of [0, 299]) expect(await broker().pending(`${name}-${n}`)).toBe(1)
    }))

  it("takes a client and a prefix, leaves the client open, and refuses only the job over sizeLimit", ({ expect }) =>
    onStage(broker(), async ({ consume, publisher }) => {
      const queue = await broker().declare()
      const connection = new Redis(broker().server.url, { maxRetriesPerRequest: null })
      try {
        const publish = await publisher(
          BullMq.layerPublisher({ connection, prefix: "p", defaultJobOptions: { sizeLimit: 200 } })
        )
        const outcomes = await publish(encoded(queue, "big", "x".repeat(200)), encoded(queue, "small"))
        expect(outcomes).toMatchObject([{ _tag: "Unsendable" }, "confirmed"])
        const worker = await consume(queue, undefined, { connection, worker: { prefix: "p" } })
        await worker.ran(1)
        await worker.close()
        expect(worker.payloads()).toEqual(["small"])
        expect(await connection.ping()).toBe("PONG")
      } finally {
        connection.disconnect()
      }
    }))
})

survivesRestart(broker, () => broker().declare())
