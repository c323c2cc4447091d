import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Redacted, Schema } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import * as Outbox from "effect-idempotency/outbox"
import { describe, expect as expectThat, it } from "vitest"
import type { Server } from "../../../scripts/servers/index.js"
import { unique } from "../../support/storages.js"
import type { Broker } from "./brokers.js"
import { publishers } from "./consumers.js"
import { encoded, onStage, quick, type Stage, until } from "./harness.js"

/** Whatever a client had buffered arrives once the link is back, so the broker shows what was kept. */
export const queuesNoRetries = async (
  broker: Broker,
  { consume, proxy, publisher }: Stage,
  layerAt: (url: string) => Layer.Layer<Outbox.Publisher> | Promise<Layer.Layer<Outbox.Publisher>>
) => {
  const [queue, link] = [await broker.declare(), await proxy()]
  const publish = await publisher(await layerAt(link.url))
  const confirm = (id: string) =>
    until(`${id} is confirmed`, async () => (await publish(encoded(queue, id)).catch(() => []))[0] === "confirmed")
  await confirm("before")
  link.blackHole()
  for (const id of ["unanswered", "retry-1", "retry-2", "retry-3"]) await publish.briefly(encoded(queue, id))
  link.restore()
  await confirm("after")
  const worker = await consume(queue, undefined, { concurrency: 1 })
  await until("the last has arrived", () => worker.payloads().includes("after"))
  expectThat(worker.payloads().filter((id) => id !== "unanswered")).toEqual(["before", "after"])
}

/** What every broker's Publisher must do, under the real relay. */
export const publisherContract = (broker: () => Broker, postgres: () => Server, { hasRoutes = true } = {}) => {
  const withOutbox = (body: (stage: Stage) => Promise<unknown>) => {
    const client = PgClient.layer({ url: Redacted.make(postgres().url), connectTimeout: "60 seconds" })
    const outbox = Layer.provideMerge(Outbox.layer({ source: null, table: unique() }), client)
    return onStage(broker(), body, Layer.merge(outbox, MemoryStorage.layer()))
  }

  const enqueue = async ({ run }: Stage, topic: string, ids: ReadonlyArray<string>, source?: string) => {
    const messages = ids.map((id) => ({ id, topic, source, payload: id }))
    return run((await run(PgClient.PgClient)).withTransaction(Outbox.enqueue(Schema.String, messages)))
  }

  /** Starts a relay, and counts the messages that it has offered to the Publisher. */
  const relay = async ({ open }: Stage, url = broker().server.url, options: Outbox.RelayOptions = {}) => {
    const tally = { offered: 0 }
    const counting = Layer.function(Outbox.Publisher, Outbox.Publisher, ({ publish }) => ({
      publish: (messages) => ((tally.offered += messages.length), publish(messages))
    }))
    const layer = Outbox.layerRelay({ ...quick, pollInterval: "100 millis", ...options })
    await open(Layer.provide(layer, Layer.provide(counting, publishers[broker().name](url))))
    return tally
  }

  const backlogIs = ({ run }: Stage, size: number, parked = 0) =>
    until(`the backlog is ${size}, with ${parked} parked`, async () => {
      const backlog = await run(Outbox.backlog)
      return backlog.size === size && backlog.parked === parked
    })

  describe.concurrent("publishing", () => {
    it("delivers awkward ids as they are, and equal ids of different sources", ({ expect }) =>
      withOutbox(async (stage) => {
        const queue = await broker().declare()
        const ids = [
          "123",
          "order:1",
          "a:b:c",
          "0",
          "0:1",
          "meta",
          "wait",
          "a@b",
          "a%40b",
          " a",
          "a",
          "x\r\nNats-Rollup: all",
          "注文",
          "é".repeat(512)
        ]
        await enqueue(stage, queue, ids)
        await enqueue(stage, queue, ["a"], "b")
        await relay(stage)
        const worker = await stage.consume(queue)
        await worker.ran(ids.length + 1)
        await backlogIs(stage, 0)
        expect(worker.runs.map(({ id }) => id).sort()).toEqual([...ids, "a"].sort())
        expect(worker.runs.every(({ id, payload }) => id === payload)).toBe(true)
      }))

    it("delivers a dead-lettered message that is enqueued again under its id", ({ expect }) =>
      withOutbox(async (stage) => {
        const queue = await broker().declare()
        await relay(stage)
        const script = [Effect.fail("no")]
        const worker = await stage.consume(queue, () => script.shift() ?? Effect.void, { attempts: 1 })
        await enqueue(stage, queue, ["m"])
        await stage.dead(queue)
        for (const id of ["m", "last"]) {
          await backlogIs(stage, 0)
          await enqueue(stage, queue, [id])
        }
        await until("the last has arrived", () => worker.payloads().includes("last"))
        await worker.finish()
        expect(worker.payloads().sort()).toEqual(["last", "m", "m"])
      }))

    it("marks nothing sent and parks nothing while the link is cut mid-publish", ({ expect }) =>
      withOutbox(async (stage) => {
        const [queue, link] = [await broker().declare(), await stage.proxy()]
        const worker = await stage.consume(queue)
        const tally = await relay(stage, link.url, { maxAttempts: 1 })
        await enqueue(stage, queue, ["before"])
        await worker.ran(1)
        await backlogIs(stage, 0)

        link.blackHole()
        const ids = Array.from({ length: 20 }, (_, n) => `m-${n}`)
        tally.offered = 0
        await enqueue(stage, queue, ids)
        await until("the relay is publishing", () => tally.offered > 0)
        link.refuse()
        await until("it has failed, and tried again", () => tally.offered > ids.length)
        expect(await stage.run(Outbox.backlog)).toMatchObject({ size: 20, parked: 0 })
        expect(worker.runs).toHaveLength(1)

        link.restore()
        await backlogIs(stage, 0)
        await worker.ran(21)
        expect(worker.payloads().sort()).toEqual([...ids, "before"].sort())
      }))

    it("does not confirm what the broker did not: a cut while it waits, or a broker that is down from the start", ({
      expect
    }) =>
      onStage(broker(), async ({ consume, proxy, publisher }) => {
        const [queue, link] = [await broker().declare(), await proxy()]
        link.refuse()
        const publish = await publisher(publishers[broker().name](link.url))
        const outcomeOf = (id: string) =>
          publish(encoded(queue, id)).then(
            ([outcome]) => (outcome === "confirmed" ? outcome : outcome!._tag),
            (error) => error.name.replace("(FiberFailure) ", "")
          )
        expect(await outcomeOf("m-1")).toBe("Unavailable")
        link.restore()
        await until("it has connected", async () => (await outcomeOf("m-1")) === "confirmed")

        link.blackHole()
        const cutOff = outcomeOf("m-2")
        await new Promise((resolve) => setTimeout(resolve, 200))
        link.refuse()
        expect(await cutOff).toBe("Unavailable")
        link.restore()
        await until("it has reconnected", async () => (await outcomeOf("m-2")) === "confirmed")

        const worker = await consume(queue)
        await worker.ran(2)
        expect(worker.payloads().sort()).toEqual(["m-1", "m-2"])
      }))

    it("queues no retries behind a publish that a silent broker left unanswered", () =>
      onStage(broker(), (stage) => queuesNoRetries(broker(), stage, publishers[broker().name])))

    it("parks a message whose topic the broker cannot take, while the others flow", ({ expect }) =>
      withOutbox(async (stage) => {
        const queue = await broker().declare()
        await enqueue(stage, `no: such\r\n${"x".repeat(300)}`, ["bad"])
        await enqueue(stage, queue, ["good"])
        await relay(stage, undefined, { maxAttempts: 2 })
        const worker = await stage.consume(queue)
        await worker.ran(1)
        await backlogIs(stage, 0, 1)
        expect(worker.payloads()).toEqual(["good"])
      }))

    if (hasRoutes)
      it("does not mark a message sent while its route is unbound", ({ expect }) =>
        withOutbox(async (stage) => {
          const queue = unique()
          await enqueue(stage, queue, ["m"])
          await relay(stage, undefined, { maxAttempts: 2 })
          await backlogIs(stage, 0, 1)

          await broker().declare(queue)
          await stage.run(Outbox.redrive("all"))
          const worker = await stage.consume(queue)
          await worker.ran(1)
          expect(worker.payloads()).toEqual(["m"])
        }))
  })
}
