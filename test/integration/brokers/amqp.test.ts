import { PgClient } from "@effect/sql-pg"
import type { ConsumeMessage } from "amqplib"
import { Effect, Layer, Redacted } from "effect"
import * as Amqp from "effect-idempotency/amqp"
import { Unsendable } from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { afterAll, beforeAll, describe, it, vi } from "vitest"
import { unique } from "../../support/storages.js"
import { quorum, rabbitMq } from "./brokers.js"
import { consumerContract } from "./consumerContract.js"
import type { Handler } from "./consumers.js"
import { counted, encoded, onStage, until } from "./harness.js"
import { publisherContract } from "./publisherContract.js"
import { survivesRestart } from "./restart.js"
import { shareServers } from "./servers.js"

const { broker, postgres } = shareServers(rabbitMq)

consumerContract(broker, postgres)
publisherContract(broker, postgres)

describe.concurrent("RabbitMQ", () => {
  const bound = async (queue: string, pattern: string) => {
    const exchange = unique()
    await broker().onChannel(async (channel) => {
      await channel.assertExchange(exchange, "topic")
      await channel.bindQueue(queue, exchange, pattern)
    })
    return exchange
  }

  it("swaps a long-held message for a copy that keeps its route, properties and failures", ({ expect }) =>
    onStage(broker(), async ({ consume, dead }) => {
      const [queue, other] = [await broker().declare(), await broker().declare()]
      const exchange = await bound(queue, "order.*")
      await broker().onChannel(async (channel) => {
        await channel.bindQueue(other, exchange, "copy")
        const properties = { messageId: "m", appId: "shop", CC: "copy", headers: { tenant: "t-1" } }
        channel.publish(exchange, "order.placed", Buffer.from("1"), properties)
      })
      const worker = await consume(queue, () => Effect.fail("no"), { attempts: 2, minBackoff: "31 seconds" })
      expect((await dead(queue))[0]!.reason).toMatch(/^Attempt 2 of 2/)
      await worker.finish()

      const same = { id: "m", source: `amqp/${queue}/shop`, topic: "order.placed", raw: { fields: { exchange } } }
      expect(worker.runs).toMatchObject([same, same])
      const { headers } = (worker.runs[1]!.raw as ConsumeMessage).properties
      expect(headers).toMatchObject({ tenant: "t-1", "x-idempotency-failures": 1 })
      expect(await broker().takeAll(other)).toHaveLength(1)
    }))

  it("runs nothing when a finished message comes again because its ack was lost", ({ expect }) =>
    onStage(broker(), async ({ consume, proxy, run }) => {
      const [queue, link] = [await broker().declare(), await proxy()]
      const worker = await consume(queue, () => Effect.sync(link.blackHole), {}, link.url)
      await broker().send(queue, 1, { id: "m" })
      await until("it is processed", async () => (await run(worker.layer.inspect("m")))[0]?.state === "processed")
      link.cut()
      link.restore()
      await until("it is skipped", () => counted("replays", queue) === 1)
      await worker.finish()
      expect(worker.runs).toHaveLength(1)
    }))

  it("runs messages without a message-id unguarded, and counts them", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const queue = await broker().declare(undefined, {})
      for (const _ of [1, 2]) await broker().send(queue, "same")
      const worker = await consume(queue)
      await worker.ran(2)
      await worker.finish()
      expect([counted("keyless", queue), counted("runs", queue)]).toEqual([2, 0])
    }))

  it("lets messages pass more failing ones than its prefetch holds, on a classic queue", ({ expect }) =>
    onStage(broker(), async ({ consume, publisher }) => {
      const queue = await broker().declare(undefined, {})
      await (
        await publisher()
      )(...Array.from({ length: 41 }, (_, n) => encoded(queue, `m-${n}`, n)))
      const options = { concurrency: 1, minBackoff: "1 hour" }
      const worker = await consume(queue, ({ payload }) => (payload === 40 ? Effect.void : Effect.fail("no")), options)
      await worker.ran(41)
      await worker.close()
      await until("the failing ones are back", async () => (await broker().pending(queue)) === 40)
      expect(worker.payloads()).toEqual(Array.from({ length: 41 }, (_, n) => n))
    }))

  it.for([quorum, {}])(
    "stays the single active consumer, and lets messages pass more failing ones than its prefetch holds: %o",
    (settings, { expect }) =>
      onStage(broker(), async ({ consume, publisher }) => {
        const queue = await broker().declare(undefined, { ...settings, "x-single-active-consumer": true })
        const handler: Handler = ({ payload }) => (Number(payload) < 10 ? Effect.fail("no") : Effect.void)
        const options = { concurrency: 1, minBackoff: "1 hour" }
        const [active, standby] = [await consume(queue, handler, options), await consume(queue, handler, options)]
        const numbers = Array.from({ length: 20 }, (_, n) => n)
        await (
          await publisher()
        )(...numbers.map((n) => encoded(queue, `m-${n}`, n)))
        await until("each has run", () => active.runs.length >= numbers.length || standby.runs.length > 0)
        expect([active.payloads(), standby.payloads()]).toEqual([numbers, []])

        await active.close()
        await broker().send(queue, 20)
        // The failing ones may run first, and closing then would leave this one in the queue too.
        await until("the standby has the new one", () => standby.payloads().includes(20))
        await standby.close()
        await until("the failing ones are back", async () => (await broker().pending(queue)) === 10)
        expect(standby.payloads()).toContain(20)
      })
  )

  it("retries every failed message in the one active consumer, though most wait in the queue", ({ expect }) =>
    onStage(broker(), async ({ consume, publisher }) => {
      const queue = await broker().declare(undefined, { "x-single-active-consumer": true })
      const seen = new Set<unknown>()
      const handler: Handler = ({ id }) => (seen.has(id) ? Effect.void : Effect.fail(seen.add(id).size))
      const options = { concurrency: 1, attempts: 2 }
      const [active, standby] = [await consume(queue, handler, options), await consume(queue, handler, options)]
      await (
        await publisher()
      )(...Array.from({ length: 12 }, (_, n) => encoded(queue, `m-${n}`)))
      await until("each has run twice", () => active.runs.length >= 24 || standby.runs.length > 0)
      expect([active.runs.length, standby.runs.length, counted("dead_letters", queue)]).toEqual([24, 0, 0])
    }))

  it("keeps old dead letters under a policy that limits their queue's length", ({ expect }) =>
    onStage(broker(), async ({ consume, logs }) => {
      const queue = await broker().declare(undefined, {})
      await broker().control("set_policy", queue, `^${queue}.dead-letters$`, '{"max-length":1}')
      await consume(queue, () => Effect.fail("no"), { attempts: 1 })
      const stored = () => broker().onChannel((channel) => channel.checkQueue(`${queue}.dead-letters`))
      await broker().send(queue, 0)
      await until("it is stored", () =>
        stored().then(
          ({ messageCount }) => messageCount > 0,
          () => false
        )
      )
      for (const n of [1, 2, 3, 4]) await broker().send(queue, n)
      await until("they are given up", () => logs.filter((line) => line.startsWith("Dead-lettering")).length === 5)
      await until("one is held", () => logs.join().includes("could not be stored"), 30_000)
      expect((await broker().deadLetters(queue))[0]).toMatchObject({ body: "0" })
    }))

  it("dead-letters a message that workers keep losing, before the quorum queue would drop it", ({ expect }) =>
    onStage(broker(), async ({ consume, dead }) => {
      const queue = await broker().declare()
      await broker().send(queue, 1, { id: "m" })
      for (let lost = 0; lost < 15; lost++)
        await until("it is taken", () => broker().onChannel((channel) => channel.get(queue)))
      const worker = await consume(queue)
      expect(await dead(queue)).toEqual([{ body: "1", reason: "It was delivered 15 times and never settled" }])
      await worker.finish()
      expect(worker.runs).toEqual([])
    }))

  it("adds up lost deliveries across copies on a classic queue, as when a hang outlasts the consumer timeout", ({
    expect
  }) =>
    onStage(broker(), async ({ consume, dead }) => {
      const queue = await broker().declare(undefined, {})
      await broker().send(queue, 1, { id: "m" })
      for (let lost = 1; lost <= 15; lost++) {
        await until("it is taken", () => broker().onChannel((channel) => channel.get(queue)))
        const worker = await consume(queue, () => Effect.never, { grace: "10 millis" })
        await (lost < 15 ? worker.ran(1) : dead(queue))
        await worker.close()
      }
      expect(await dead(queue)).toEqual([{ body: "1", reason: "It was delivered 15 times and never settled" }])
    }))

  it("keeps a held message through more restarts of its worker than the delivery limit", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const queue = await broker().declare(undefined, { ...quorum, "x-delivery-limit": 2 })
      await broker().send(queue, 1, { id: "m" })
      for (let restarts = 0; restarts < 4; restarts++) {
        const worker = await consume(queue, () => Effect.never, { grace: "10 millis" })
        await worker.ran(1)
        await worker.close()
      }
      const worker = await consume(queue)
      await worker.ran(1)
      expect(worker.payloads()).toEqual([1])
    }))

  it("sends dead letters to a chosen exchange, without their expiration", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const [queue, morgue] = [await broker().declare(undefined, {}), await broker().declare(undefined, {})]
      const exchange = await bound(morgue, "#")
      await broker().onChannel(async (channel) => channel.sendToQueue(queue, Buffer.from("{"), { expiration: 600_000 }))
      const worker = await consume(queue, undefined, { deadLetters: { exchange } })
      await until("it is there", async () => (await broker().takeAll(morgue)).length > 0)
      await worker.finish()
      const properties = {
        expiration: undefined,
        headers: { "x-idempotency-error": "The message is not JSON in UTF-8" }
      }
      expect(await broker().takeAll(morgue)).toMatchObject([{ fields: { routingKey: queue }, properties }])
    }))

  it("fails to start on a missing queue, and takes up a queue that is deleted and declared again", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const queue = unique()
      await expect(consume(queue)).rejects.toThrow("NOT_FOUND")
      const worker = await consume(await broker().declare(queue, {}))
      await broker().onChannel((channel) => channel.deleteQueue(queue))
      await broker().send(await broker().declare(queue, {}), 1)
      await worker.ran(1)
      expect(worker.payloads()).toEqual([1])
    }))

  it("blames only the unroutable messages of a batch; a missing exchange or a full queue blames none", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const queue = await broker().declare(undefined, { "x-max-length": 2, "x-overflow": "reject-publish" })
      const to = (exchange: string) => publisher(Amqp.layerPublisher({ connection: broker().server.url, exchange }))
      const publish = await to(await bound(queue, "bound"))
      const outcomes = await publish(encoded("bound", "1"), encoded("unbound", "1"), encoded("bound", "2"))
      expect(outcomes).toMatchObject(["confirmed", { _tag: "Unsendable" }, "confirmed"])
      expect(await publish(encoded("bound", "3"))).toMatchObject([{ _tag: "Unavailable" }])
      const missing = await (await to(unique()))(encoded("bound", "1"))
      expect(missing).toMatchObject([{ _tag: "Unavailable", message: expect.stringContaining("NOT_FOUND") }])
    }))
})

it("blames a message over RabbitMQ's size limit, and its neighbours get through", ({ expect }) =>
  onStage(broker(), async ({ publisher }) => {
    const queue = await broker().declare(undefined, {})
    const publish = await publisher()
    const huge = { id: "huge", topic: queue, body: "0".repeat(2 ** 27 + 1) }
    expect(await publish(huge, encoded(queue, "m"))).toMatchObject([{ _tag: "Unsendable" }, { _tag: "Unavailable" }])
    expect(await publish(huge, encoded(queue, "m"))).toMatchObject([{ _tag: "Unsendable" }, "confirmed"])
  }))

it("matches returns to their messages in linear time, and blames every equal one", ({ expect, onTestFinished }) =>
  onStage(broker(), async ({ publisher }) => {
    const [publish, unbound] = [await publisher(), unique()]
    const messages = Array.from({ length: 1000 }, (_, n) => encoded(unbound, `m-${n % 500}`))
    const comparisons = vi.spyOn(Buffer.prototype as Buffer, "equals")
    onTestFinished(() => comparisons.mockRestore())
    const outcomes = await publish(...messages)
    expect(outcomes.filter((outcome) => outcome instanceof Unsendable)).toHaveLength(1000)
    expect(comparisons.mock.calls.length).toBeLessThan(5000)
  }))

it("sends nothing more while a memory alarm blocks it, says why, and carries on afterwards", ({ expect }) =>
  onStage(broker(), async ({ consume, publisher }) => {
    const [queue, publish] = [await broker().declare(undefined, {}), await publisher()]
    await publish(encoded(queue, "before"))
    await broker().control("set_vm_memory_high_watermark", "0")
    try {
      const isRefused = async (id: string) =>
        JSON.stringify(await publish.briefly(encoded(queue, id))).includes("low on memory")
      await until("it is blocked", () => isRefused("unanswered"), 10_000)
      for (const id of ["retry-1", "retry-2"]) expect(await isRefused(id)).toBe(true)
    } finally {
      await broker().control("set_vm_memory_high_watermark", "0.4")
    }
    await until("it is sent", async () => (await publish(encoded(queue, "after")).catch(() => []))[0] === "confirmed")
    const worker = await consume(queue, undefined, { concurrency: 1 })
    await until("the last has arrived", () => worker.payloads().includes("after"))
    expect(worker.payloads().filter((id) => id !== "unanswered")).toEqual(["before", "after"])
  }))

describe("with a consumer timeout of half a second", () => {
  // Channels read both settings when they open. The timeout is checked at each tick.
  const setTimes = (timeout: number, tick: number) =>
    broker().control(
      "eval",
      `application:set_env([{rabbit, [{consumer_timeout, ${timeout}}, {channel_tick_interval, ${tick}}]}]).`
    )
  beforeAll(() => setTimes(500, 100))
  afterAll(() => setTimes(1_800_000, 60_000))

  // With the memory Layer each redelivery is swapped for a copy, which waits about as long as this timeout.
  const onPostgres = () =>
    Layer.provide(
      PostgresStorage.layer({ table: unique(), timeout: "60 seconds" }),
      PgClient.layer({ url: Redacted.make(postgres().url), connectTimeout: "60 seconds" })
    )

  it.concurrent.for([quorum, {}])(
    "lets a handler that outlasts it finish, and skips its message: %o",
    (settings, { expect }) =>
      onStage(
        broker(),
        async ({ consume, logs }) => {
          const queue = await broker().declare(undefined, settings)
          await broker().send(queue, 1, { id: "m" })
          const release = Effect.unsafeMakeLatch()
          const worker = await consume(queue, () => release.await)
          await until("it has come again", () => counted("in_flight", queue) > 0)
          expect(logs.join()).toMatch(/acknowledgement on channel \d+ timed out/)
          release.unsafeOpen()
          await until("it is skipped", () => counted("replays", queue) > 0)
          await worker.close()
          expect([worker.runs.length, await broker().deadLetters(queue)]).toEqual([1, []])
        },
        onPostgres()
      )
  )

  it.concurrent("gives up on a keyless message whose handler outlasts it every time", ({ expect }) =>
    onStage(
      broker(),
      async ({ consume, dead }) => {
        const queue = await broker().declare(undefined, {})
        await broker().send(queue, 1)
        // Each run ends only when the next delivery starts another.
        let previous = Effect.unsafeMakeLatch()
        const handler = () => {
          previous.unsafeOpen()
          return (previous = Effect.unsafeMakeLatch()).await
        }
        await consume(queue, handler, { grace: "1 millis" })
        expect(await dead(queue)).toEqual([{ body: "1", reason: "15 workers died or lost it while they handled it" }])
      },
      onPostgres()
    ))
})

// A quorum queue that is this new would come back without a leader.
survivesRestart(broker, () => broker().declare(undefined, {}))
