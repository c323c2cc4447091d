import { nanos } from "@nats-io/transport-node"
import { Chunk, Effect, Stream } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as RedisStorage from "effect-idempotency/redis"
import { build } from "esbuild"
import { type ChildProcess, fork } from "node:child_process"
import { mkdtemp, rm } from "node:fs/promises"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { afterAll, beforeAll, describe, it, vi } from "vitest"
import { type Broker, bullMq, nats, rabbitMq } from "./brokers.js"
import { counted, onStage, until } from "./harness.js"

// They mostly wait.
vi.setConfig({ maxConcurrency: 6 })

let bull: Awaited<ReturnType<typeof bullMq>>
let jetStream: Awaited<ReturnType<typeof nats>>
let rabbit: Awaited<ReturnType<typeof rabbitMq>>
let folder: string

// These tests start about a hundred workers, and a bundle loads eight times as fast as the source.
const bundle = async () => {
  folder = await mkdtemp(join(tmpdir(), "idempotency-poison-"))
  await build({
    entryPoints: [join(import.meta.dirname, "poisonedWorker.ts")],
    outfile: join(folder, "worker.mjs"),
    bundle: true,
    platform: "node",
    format: "esm",
    mainFields: ["module", "main"],
    banner: {
      js: 'import { createRequire as requireFrom } from "node:module"; const require = requireFrom(import.meta.url)'
    }
  })
}

beforeAll(() =>
  Promise.all([
    bullMq().then((it) => (bull = it)),
    nats().then((it) => (jetStream = it)),
    rabbitMq().then((it) => (rabbit = it)),
    bundle()
  ])
)
afterAll(() => Promise.all([bull?.stop(), jetStream?.stop(), rabbit?.stop(), rm(folder, { recursive: true })]))

const onRedis = () => RedisStorage.layer({ url: bull.server.url, timeout: "60 seconds" })

const queues = {
  BullMQ: async () => [bull, await bull.declare()],
  JetStream: async () => [jetStream, await jetStream.declare(undefined, { ack_wait: nanos(600) })],
  "a quorum queue": async () => [rabbit, await rabbit.declare()],
  "a classic queue": async () => [rabbit, await rabbit.declare(undefined, {})]
} satisfies Record<string, () => Promise<[Broker, string]>>

const brisk = JSON.stringify({ claimTtl: "500 millis", worker: { lockDuration: 600, stalledInterval: 150 } })

describe.concurrent("a message that kills its worker", () => {
  it.for([
    ["BullMQ", "Redis"],
    ["JetStream", "Redis"],
    ["a quorum queue", "Redis"],
    ["a classic queue", "Redis"],
    ["a classic queue", "memory"]
  ] as const)(
    "is dead-lettered, and its bystanders are handled: %s, with keys in %s",
    async ([kind, store], { expect }) => {
      const [broker, queue] = await queues[kind]()
      for (const id of ["early", "killer", "late"]) await broker.send(queue, id, { id })
      const args = [broker.name, broker.server.url, queue, store === "Redis" ? bull.server.url : "", brisk]
      const handled = new Set<unknown>()
      let deaths = 0
      let worker: ChildProcess
      const start = () => {
        worker = fork(join(folder, "worker.mjs"), args, { execArgv: [] })
        worker.on("message", (id) => handled.add(id)).on("exit", () => ++deaths < 25 && start())
      }
      start()
      try {
        await until("all three are settled", async () => {
          // Asking RabbitMQ for dead letters is dear.
          const mayBeDone = handled.size > 0 || deaths >= 14
          return deaths >= 25 || (mayBeDone && handled.size + (await broker.deadLetters(queue)).length >= 3)
        })
        await until(
          "the last of its marks is gone",
          async () => deaths >= 25 || (await bull.connection.keys(`idempotency:lost:${queue}:*:14`)).length === 0
        )
      } finally {
        worker!.removeAllListeners("exit").kill("SIGKILL")
      }
      const reason =
        store === "Redis"
          ? "15 workers died or lost it while they handled it"
          : expect.stringMatching(/delivered (1[5-9]|[2-9]\d) times and never settled/)
      expect(await broker.deadLetters(queue)).toEqual([{ body: '"killer"', reason }])
      expect([...handled].sort()).toEqual(["early", "late"])
      // Meeting the dead worker's claim, as it does after each death, did not count.
      expect(deaths).toBeGreaterThanOrEqual(store === "Redis" ? 15 : 14)
      expect(deaths).toBeLessThan(20)
    }
  )
})

describe.concurrent("an innocent message that is delivered again and again", () => {
  const loseOnJetStream = async (stream: string, times: number) => {
    const consumer = await jetStream.js.consumers.get(stream, "c")
    for (let lost = 0; lost < times; lost++) (await consumer.next())!.nak()
  }

  it("is handled after any number of hand-backs, and leaves no record but its own", ({ expect }) =>
    onStage(
      jetStream,
      async ({ consume, run }) => {
        const stream = await jetStream.declare()
        await jetStream.send(stream, 1)
        for (let restarts = 0; restarts < 18; restarts++) {
          const worker = await consume(stream, () => Effect.never, { grace: "1 millis" })
          await worker.ran(1)
          await worker.close()
        }
        const worker = await consume(stream)
        await worker.ran(1)
        await worker.finish()
        expect(await jetStream.deadLetters(stream)).toEqual([])
        const marks = await run(Stream.runCollect(Storage.list({ prefix: `idempotency:lost:${stream}:` })))
        expect(Chunk.toArray(marks)).toEqual([])
      },
      onRedis()
    ))

  it("is handled though it only waited in workers that died, and outlives a quorum queue's delivery limit", ({
    expect
  }) =>
    onStage(
      rabbit,
      async ({ consume, proxy }) => {
        const [queue, link] = [await rabbit.declare(), await proxy()]
        await rabbit.send(queue, 1, { id: "m" })
        for (let lost = 0; lost < 20; lost++)
          await until("it is taken", () => rabbit.onChannel((channel) => channel.get(queue)))
        const first = await consume(queue, () => Effect.never, { claimTtl: "1 second", grace: "1 millis" }, link.url)
        await until("it is settled or runs", () => first.runs.length + counted("dead_letters", queue) > 0)
        link.refuse()
        await first.close()
        expect(await rabbit.deadLetters(queue)).toEqual([])
        const second = await consume(queue)
        await second.ran(1)
      },
      onRedis()
    ))

  it("is held while storage cannot count it, and handled afterwards", ({ expect }) => {
    let refusals = 0
    const backend = Effect.map(MemoryStorage.backend(), (real): Storage.Backend => ({
      ...real,
      isVolatile: false,
      execute: (operations) =>
        Effect.suspend(() =>
          ++refusals <= 3
            ? Effect.fail(new Error("down"))
            : Effect.succeed(real.execute(operations) as Array<Storage.Reply>)
        )
    }))
    return onStage(
      jetStream,
      async ({ consume, logs }) => {
        const stream = await jetStream.declare()
        await jetStream.send(stream, 1)
        await loseOnJetStream(stream, 16)
        const worker = await consume(stream, undefined, { attempts: 1 })
        await worker.finish()
        expect([worker.payloads(), await jetStream.deadLetters(stream)]).toEqual([[1], []])
        expect(logs.join()).toContain("Storage is unavailable")
      },
      Storage.layer(backend)
    )
  })

  it("is handled whatever JetStream's count, with keys in memory", ({ expect }) =>
    onStage(jetStream, async ({ consume }) => {
      const stream = await jetStream.declare()
      await jetStream.send(stream, 1)
      await loseOnJetStream(stream, 16)
      const worker = await consume(stream)
      await worker.finish()
      expect([worker.payloads(), await jetStream.deadLetters(stream)]).toEqual([[1], []])
    }))

  it("is acked if it is finished, even where the broker's count stands in", ({ expect }) =>
    onStage(rabbit, async ({ consume }) => {
      const queue = await rabbit.declare()
      await rabbit.send(queue, 1, { id: "m" })
      const first = await consume(queue)
      await first.ran(1)
      await first.finish()
      await rabbit.send(queue, 1, { id: "m" })
      for (let lost = 0; lost < 16; lost++)
        await until("it is taken", () => rabbit.onChannel((channel) => channel.get(queue)))
      await consume(queue)
      await until("it is settled", () => counted("replays", queue) + counted("dead_letters", queue) > 0)
      expect([counted("replays", queue), counted("dead_letters", queue)]).toEqual([1, 0])
    }))
})
