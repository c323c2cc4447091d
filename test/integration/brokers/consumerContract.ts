import { PgClient } from "@effect/sql-pg"
import { Duration, Effect, Layer, Option, Redacted, Schema } from "effect"
import { Idempotency, InFlight, ResultUnavailable, Storage, withIdempotency } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as QueueTier from "effect-idempotency/queue"
import { type TestQueue, transportContract } from "effect-idempotency/testing"
import { describe, it } from "vitest"
import type { Server } from "../../../scripts/servers/index.js"
import { unique } from "../../support/storages.js"
import type { Broker } from "./brokers.js"
import type { Message } from "./consumers.js"
import { counted, encoded, onStage, quick, startWorker, until } from "./harness.js"

class Declined extends Schema.TaggedError<Declined>()("Declined", { code: Schema.String }) {}

const traceId = "4bf92f3577b34da6a3ce929d0e0e4736"
const traceparent = `00-${traceId}-00f067aa0ba902b7-01`

/** What every broker's consumer must do. */
export const consumerContract = (broker: () => Broker, postgres: () => Server) => {
  const onPostgres = () =>
    PostgresStorage.layer({ table: unique(), timeout: "60 seconds" }).pipe(
      Layer.provideMerge(PgClient.layer({ url: Redacted.make(postgres().url), connectTimeout: "60 seconds" }))
    )

  describe.concurrent("the transport contract", () => {
    const newQueue = Effect.promise(async (): Promise<TestQueue> => {
      const { queue, ...underTest } = await broker().underTest()
      return {
        ...underTest,
        send: (body) => Effect.promise(() => broker().send(queue, JSON.parse(body), { id: unique() })),
        pending: Effect.promise(() => broker().pending(queue)),
        deadLetters: Effect.promise(() => broker().deadLetters(queue))
      }
    })
    for (const { name, run } of transportContract(newQueue, { timeout: "3 minutes" })) it(name, run)
  })

  describe.concurrent("reading", () => {
    it("decodes envelopes and plain messages alike, and takes no payload for an envelope", ({ expect }) =>
      onStage(broker(), async ({ consume, publisher }) => {
        const queue = await broker().declare()
        const payload = Schema.Struct({ id: Schema.String, payload: Schema.Date })
        const value = { id: "inner", payload: new Date(0) }
        await (
          await publisher()
        )(encoded(queue, "e-1", value, { source: "shop", correlationId: "c-1" }))
        await broker().send(queue, value, { id: "p-1" })
        await broker().send(queue, value, { id: "p-2" })
        const worker = await consume(queue, undefined, { payload, concurrency: 1 })
        await worker.ran(3)
        await worker.finish()
        expect(worker.payloads()).toEqual([value, value, value])
        expect(worker.runs).toMatchObject([
          { id: "e-1", source: "shop", correlationId: "c-1" },
          { id: "p-1" },
          { id: "p-2" }
        ])
      }))

    it('reads another producer\'s envelopes with format: "envelope", and skips a resent one', ({ expect }) =>
      onStage(broker(), async ({ consume, run }) => {
        const queue = await broker().declare()
        const worker = await consume(queue, undefined, { format: "envelope" })
        for (const source of ["a", "b", "a"]) await broker().send(queue, { id: "m:1", source, payload: source })
        await until("the copy is skipped", () => counted("replays", queue) === 1)
        await worker.ran(2)
        await worker.finish()
        expect(worker.payloads().sort()).toEqual(["a", "b"])

        const key = worker.layer.keyOf({ id: "m:1", source: "a" })
        expect(key).toBe(`idempotency:queue:${queue}:a:m%3A1`)
        expect(Option.getOrThrow(await run(Storage.inspect(key))).state).toBe("processed")
        expect((await run(worker.layer.inspect("m:1"))).map((entry) => entry.state)).toEqual(["processed", "processed"])
        expect(await run(worker.layer.inspect("1"))).toEqual([])
      }))

    it("runs one subscriber's messages of two queues, though their ids are equal", ({ expect }) =>
      onStage(broker(), async ({ consume }) => {
        for (const queue of [await broker().declare(), await broker().declare()]) {
          await broker().send(queue, queue, { id: "order-1" })
          const worker = await consume(queue, undefined, { subscriber: "both" })
          await worker.ran(1)
          expect(worker.payloads()).toEqual([queue])
        }
      }))

    it("dead-letters an undecodable message with its cause, and logs no payload", ({ expect }) =>
      onStage(broker(), async ({ consume, dead, logs }) => {
        const queue = await broker().declare()
        await broker().send(queue, { amount: "secret" }, { id: "bad" })
        await broker().send(queue, { amount: 1 }, { id: "good" })
        const worker = await consume(queue, undefined, { payload: Schema.Struct({ amount: Schema.Number }) })
        const reason = "The message does not fit its Schema at amount: Expected number"
        expect(await dead(queue)).toEqual([{ body: '{"amount":"secret"}', reason }])
        await worker.ran(1)
        await worker.finish()
        expect(worker.payloads()).toEqual([{ amount: 1 }])
        expect(counted("dead_letters", queue)).toBe(1)
        expect(logs.join()).toContain(reason)
        expect(logs.join()).not.toContain("secret")
      }))

    it("keys by the payload, runs a keyless message, and dead-letters a bad or reused key", ({ expect }) =>
      onStage(broker(), async ({ consume, dead }) => {
        const queue = await broker().declare()
        const bodies = [
          ["k", 1],
          ["k", 1],
          ["k", 2],
          ["", 3],
          [null, 4],
          [null, 4]
        ]
        for (const body of bodies) await broker().send(queue, body)
        const worker = await consume(queue, undefined, {
          concurrency: 1,
          key: ({ payload }: { payload: [string] }) => payload[0],
          fingerprint: ({ payload }: Message) => payload
        })
        await worker.ran(3)
        const letters = await dead(queue, 2)
        await worker.finish()
        expect(worker.payloads()).toEqual([
          ["k", 1],
          [null, 4],
          [null, 4]
        ])
        expect(letters.map(({ reason }) => reason.split(":")[0]).sort()).toEqual(["InvalidKey", "KeyReused"])
        expect(counted("keyless", queue)).toBe(2)
      }))

    it.for([
      ["a bigint", Schema.BigIntFromSelf, "json"],
      ["a string", Schema.String, "json"],
      ["a bigint in an envelope", Schema.BigInt, "envelope"]
    ] as const)("keeps every digit of a large integer: %s", ([, eventId, format], { expect }) =>
      onStage(broker(), async ({ consume }) => {
        const queue = await broker().declare()
        const ids = ["1790000000000000000", "1790000000000000001", "1790000000000000002"]
        for (const id of ids) {
          const json = `{"eventId":${id},"ignored":1790000000000000003,"share":0.10000000000000001}`
          await broker().send(queue, Buffer.from(format === "json" ? json : `{"id":"m","payload":${json}}`))
        }
        const worker = await consume(queue, undefined, {
          format,
          concurrency: 1,
          payload: Schema.Struct({ eventId, share: Schema.Number }),
          key: ({ payload }: { payload: { eventId: unknown } }) => String(payload.eventId)
        })
        await until("all are settled", () => worker.runs.length + counted("dead_letters", queue) === ids.length)
        const read = eventId === Schema.String ? String : BigInt
        expect(worker.payloads()).toEqual(ids.map((id) => ({ eventId: read(id), share: 0.1 })))
      })
    )

    it("dead-letters an integer that a number would round, and says what to do", ({ expect }) =>
      onStage(broker(), async ({ consume, dead }) => {
        const queue = await broker().declare()
        for (const id of [1, 2]) await broker().send(queue, Buffer.from(`{"eventId":179000000000000000${id}}`))
        const worker = await consume(queue, undefined, {
          payload: Schema.Struct({ eventId: Schema.Number }),
          key: ({ payload }: { payload: { eventId: number } }) => String(payload.eventId)
        })
        await until("one is settled", () => worker.runs.length + counted("dead_letters", queue) > 0)
        expect(worker.payloads()).toEqual([])
        const reason =
          "The message has an integer at eventId that a number would round. Read it with Schema.BigInt or Schema.String"
        expect(await dead(queue, 2)).toMatchObject([{ reason }, { reason }])
      }))

    it("dead-letters an integer that a Schema would read as text, and then round", ({ expect }) =>
      onStage(broker(), async ({ consume }) => {
        const queue = await broker().declare()
        for (const field of ["a", "b"]) await broker().send(queue, Buffer.from(`{"${field}":1790000000000000001}`))
        const a = Schema.transform(Schema.String, Schema.Positive, { decode: Number, encode: String })
        const b = Schema.compose(Schema.Trim, Schema.NumberFromString)
        const worker = await consume(queue, undefined, {
          payload: Schema.Struct({ a: Schema.optional(a), b: Schema.optional(b) })
        })
        await until("both are settled", () => worker.runs.length + counted("dead_letters", queue) === 2)
        expect(worker.payloads()).toEqual([])
      }))

    it("passes a large integer from the Publisher to Schema.Unknown as a bigint", ({ expect }) =>
      onStage(broker(), async ({ consume, publisher }) => {
        const topic = await broker().declare()
        await (
          await publisher()
        )({ id: "m", topic, body: '{"id":"m","payload":[1790000000000000001,1e20]}' })
        const worker = await consume(topic, undefined, { fingerprint: ({ payload }: Message) => payload })
        await worker.ran(1)
        expect(worker.payloads()).toEqual([[1790000000000000001n, 1e20]])
      }))

    it("continues the producer's trace, and ignores a malformed one", ({ expect }) =>
      onStage(broker(), async ({ consume, publisher }) => {
        const queue = await broker().declare()
        await (
          await publisher()
        )(encoded(queue, "e", "envelope", { traceparent }))
        await broker().send(queue, "plain", { traceparent })
        await broker().send(queue, "malformed", { traceparent: "00-nonsense" })
        const traces: Record<string, unknown> = {}
        const worker = await consume(queue, ({ payload }) =>
          Effect.map(Effect.option(Effect.currentSpan), (span) => {
            traces[payload as string] = Option.getOrNull(span)?.traceId ?? "none"
          })
        )
        await worker.ran(3)
        await worker.finish()
        expect(traces).toEqual({ envelope: traceId, plain: traceId, malformed: "none" })
      }))
  })

  describe.concurrent("failing", () => {
    it("retries a failure after a pause, under default settings", ({ expect }) =>
      onStage(broker(), async ({ consume }) => {
        const queue = await broker().declare()
        await broker().send(queue, 1, { id: "m" })
        const times: Array<number> = []
        const worker = await consume(queue, () => (times.push(Date.now()) === 1 ? Effect.fail("passing") : Effect.void))
        await worker.ran(2)
        await worker.finish()
        expect(times[1]! - times[0]!).toBeGreaterThan(900)
        expect(await broker().deadLetters(queue)).toEqual([])
      }))

    const causes = [
      ["a failure", () => Effect.fail(new Error("no\r\nstock")), "Error: no stock", {}],
      ["a throw", () => JSON.parse("{"), "SyntaxError", {}],
      ["an interruption of its own", () => Effect.interrupt, "interrupted", {}],
      ["a hang", () => Effect.never, "maxRun", { maxRun: "100 millis" }],
      [
        "an inner guard's error that says ack",
        () => Effect.fail(new ResultUnavailable({ key: "inner", reason: "notStored" })),
        "ResultUnavailable",
        {}
      ]
    ] as const
    it.for(causes)("dead-letters after its attempts: %s", ([, handler, text, options], { expect }) =>
      onStage(broker(), async ({ consume, dead }) => {
        const queue = await broker().declare()
        await broker().send(queue, 1, { id: "m" })
        const worker = await consume(queue, handler, { ...quick, attempts: 3, ...options })
        const letters = await dead(queue)
        await worker.finish()
        expect(letters).toEqual([{ body: "1", reason: expect.stringMatching(`^Attempt 3 of 3 failed: .*${text}`) }])
        expect(worker.runs).toHaveLength(3)
      })
    )

    it("outlasts a broker's delivery limit when it has more attempts", ({ expect }) =>
      onStage(broker(), async ({ consume }) => {
        const queue = await broker().declare()
        await broker().send(queue, 1, { id: "m" })
        let runs = 0
        const worker = await consume(queue, () => (++runs < 25 ? Effect.fail("passing") : Effect.void), {
          ...quick,
          attempts: 25
        })
        await worker.ran(25)
        await worker.finish()
        expect(await broker().deadLetters(queue)).toEqual([])
      }))

    it("dead-letters a final error at once, and its duplicate without a run", ({ expect }) =>
      onStage(broker(), async ({ consume, dead }) => {
        const queue = await broker().declare()
        const decline = () => Effect.fail(new Declined({ code: "51" }))
        const worker = await consume(queue, decline, { failure: Declined, format: "envelope" })
        for (const count of [1, 2]) {
          await broker().send(queue, { id: "m", payload: 1 })
          expect((await dead(queue, count))[count - 1]!.reason).toMatch(/^Declined.*51/)
        }
        await worker.finish()
        expect(worker.runs).toHaveLength(1)
      }))
  })

  describe.concurrent("holding", () => {
    it("holds duplicates in flight without an attempt, lets others pass, and runs them when the first run fails", ({
      expect
    }) =>
      onStage(broker(), async ({ consume, run }) => {
        const queue = await broker().declare()
        const worker = await consume(queue, undefined, { attempts: 1, concurrency: 2, format: "envelope" })
        const ids = Array.from({ length: 12 }, (_, n) => `held-${n}`)
        const release = Effect.unsafeMakeLatch()
        const doomed: (message: { id: string }) => Effect.Effect<void, string> = () =>
          Effect.zipRight(release.await, Effect.fail("died"))
        const first = QueueTier.batch(doomed, { subscriber: queue })
        const firstRuns = run(first(ids.map((id) => ({ id }))))
        await until("the first runs hold their keys", () => counted("runs", queue) === ids.length)

        for (const id of [...ids, "free"]) await broker().send(queue, { id, payload: id })
        await worker.ran(1)
        await until("the duplicates have asked again", () => counted("in_flight", queue) >= 2 * ids.length)
        expect(worker.payloads()).toEqual(["free"])

        release.unsafeOpen()
        await firstRuns
        await worker.ran(ids.length + 1)
        await worker.finish()
        expect(worker.payloads().sort()).toEqual([...ids, "free"].sort())
        expect(await broker().deadLetters(queue)).toEqual([])
      }))

    it("holds a message whose inner guard is in flight, without an attempt", ({ expect }) =>
      onStage(broker(), async ({ consume, open }) => {
        const queue = await broker().declare()
        const email = { name: "email", key: "m", wait: Duration.zero }
        const rival = await open(Layer.scopedDiscard(Idempotency.claim(email)))
        let sent = 0
        await broker().send(queue, 1, { id: "m" })
        const worker = await consume(
          queue,
          () =>
            withIdempotency(
              Effect.sync(() => void sent++),
              email
            ),
          { attempts: 1 }
        )
        await worker.ran(2)
        expect(sent).toBe(0)
        await rival.close()
        await until("the email is sent", () => sent === 1)
        await worker.finish()
        expect(await broker().deadLetters(queue)).toEqual([])
      }))

    it("holds messages through a storage outage, without an attempt and without spinning", ({ expect }) => {
      let isDown = true
      const refused = new Set<string>()
      const backend = Effect.map(MemoryStorage.backend(), (real): Storage.Backend => ({
        ...real,
        execute: (operations) => {
          if (!isDown) return real.execute(operations)
          for (const { key } of operations) refused.add(key)
          return Effect.fail(new Error("down"))
        }
      }))
      return onStage(
        broker(),
        async ({ consume }) => {
          const queue = await broker().declare()
          for (let n = 0; n < 20; n++) await broker().send(queue, n, { id: `m-${n}` })
          const start = performance.now()
          const worker = await consume(queue, undefined, { attempts: 1, concurrency: 2 })
          await until("six messages have been tried", () => refused.size >= 6)
          expect(performance.now() - start).toBeGreaterThan(900)
          expect(worker.runs).toEqual([])
          isDown = false
          await worker.ran(20)
          await worker.finish()
          expect(new Set(worker.payloads()).size).toBe(20)
          expect(await broker().deadLetters(queue)).toEqual([])
        },
        Storage.layer(backend)
      )
    })

    it("runs no more than `concurrency` handlers at once", ({ expect }) =>
      onStage(broker(), async ({ consume, publisher }) => {
        const queue = await broker().declare()
        await (
          await publisher()
        )(...Array.from({ length: 30 }, (_, n) => encoded(queue, `m-${n}`)))
        const full = Effect.unsafeMakeLatch()
        let [running, most] = [0, 0]
        const handler = () => {
          most = Math.max(most, ++running)
          if (running === 3) full.unsafeOpen()
          return full.await.pipe(
            Effect.zipRight(Effect.sleep(5)),
            Effect.map(() => void running--)
          )
        }
        const worker = await consume(queue, handler, { concurrency: 3 })
        await worker.ran(30)
        expect(most).toBe(3)
      }))
  })

  describe.concurrent("closing and reconnecting", () => {
    it("gives a guard inside the handler no second grace", ({ expect }) =>
      onStage(broker(), async ({ consume }) => {
        const queue = await broker().declare()
        await broker().send(queue, 1, { id: "m" })
        const [closing, steps, grace] = [Effect.unsafeMakeLatch(), [] as Array<string>, "3 seconds" as const]
        const note = (step: string) => Effect.sync(() => void steps.push(step))
        const inner = Effect.all([note("started"), closing.await, Effect.sleep("5 seconds"), note("finished")])
        const handler = () => withIdempotency(Effect.asVoid(inner), { name: "inner", key: "k", grace })
        const worker = await consume(queue, handler, { grace })
        await until("the inner handler runs", () => steps.length > 0)
        const closed = worker.close()
        setTimeout(() => closing.unsafeOpen(), 100)
        await closed
        expect(steps).toEqual(["started"])
      }))

    it("closes with a held message, which the next worker gets", ({ expect }) =>
      onStage(broker(), async ({ consume }) => {
        const queue = await broker().declare()
        await broker().send(queue, 1, { id: "m" })
        const first = await consume(queue, () =>
          Effect.fail(new InFlight({ key: "inner", retryAfter: Duration.seconds(2) }))
        )
        await first.ran(1)
        await first.close()
        const second = await consume(queue)
        await second.ran(1)
        await second.finish()
        expect(second.runs[0]).toMatchObject({ id: "m", topic: queue, source: first.runs[0]!.source })
      }))

    it("carries on after its link is cut under a running handler, which runs once", ({ expect }) =>
      onStage(broker(), async ({ consume, proxy }) => {
        const [queue, link] = [await broker().declare(), await proxy()]
        const release = Effect.unsafeMakeLatch()
        await broker().send(queue, 1, { id: "m-1" })
        const worker = await consume(
          queue,
          ({ payload }) => (payload === 1 ? release.await : Effect.void),
          {},
          link.url
        )
        await worker.ran(1)
        link.cut()
        await broker().send(queue, 2, { id: "m-2" })
        await worker.ran(2)
        release.unsafeOpen()
        // RabbitMQ took the first message back with the channel.
        if (broker().name === "amqp") await until("its second delivery is skipped", () => counted("replays", queue) > 0)
        await worker.finish()
        expect(worker.payloads()).toEqual([1, 2])
      }))

    it.for([
      ["well", "restore"],
      ["refusing connections", "refuse"],
      ["silent", "blackHole"]
    ] as const)(
      "closes, and leaves nothing that keeps its process alive, while its broker is %s",
      ([, fault], { expect }) =>
        onStage(broker(), async ({ proxy }) => {
          const [queue, link] = [await broker().declare(), await proxy()]
          const { kill, worker } = await startWorker("closingWorker.ts", [broker().name, link.url, queue])
          link[fault]()
          worker.disconnect()
          await until("the process has ended by itself", () => worker.exitCode !== null).finally(kill)
          expect(worker.exitCode).toBe(0)
          link.cut()
          // nats-server 2.9 can count a message that was handed back twice.
          await until("the broker still has the message", async () => (await broker().pending(queue)) >= 1)
        })
    )

    it("fails to start while its broker is out of reach", ({ expect }) =>
      onStage(broker(), async ({ consume, proxy }) => {
        const link = await proxy()
        link.refuse()
        await expect(consume("q", undefined, {}, link.url)).rejects.toThrow(/^Cannot consume from q/)
      }))
  })

  describe.concurrent("with the inbox", () => {
    const ledger = async (run: <A>(effect: Effect.Effect<A, unknown, unknown>) => Promise<A>) => {
      const sql = await run(PgClient.PgClient)
      const table = sql(unique())
      await run(sql`CREATE TABLE ${table} (id text)`)
      return {
        sql,
        write: (id: unknown) => sql`INSERT INTO ${table} VALUES (${String(id)})`,
        rows: () => run(sql`SELECT id FROM ${table}`)
      }
    }

    it("commits one write for a message that fails once and arrives twice", ({ expect }) =>
      onStage(
        broker(),
        async ({ consume, run }) => {
          const [queue, { rows, write }] = [await broker().declare(), await ledger(run)]
          let runs = 0
          const handler = ({ id }: Message) =>
            Effect.flatMap(write(id), () => (++runs === 1 ? Effect.fail("passing") : Effect.void))
          const worker = await consume(queue, handler, { ...quick, inbox: true, format: "envelope" })
          for (const _ of [1, 2]) await broker().send(queue, { id: "m", payload: 1 })
          await until("the duplicate is skipped", () => counted("replays", queue) === 1)
          await worker.finish()
          expect(await rows()).toEqual([{ id: "m" }])
          expect(await run(worker.layer.inspect("m"))).toMatchObject([{ key: `idempotency:inbox:${queue}:m` }])
        },
        onPostgres()
      ))

    it("never acks a handler that swallows an SQL error, and gives up on it", ({ expect }) =>
      onStage(
        broker(),
        async ({ consume, dead, run }) => {
          const [queue, { rows, sql, write }] = [await broker().declare(), await ledger(run)]
          await broker().send(queue, 1, { id: "m" })
          const handler = ({ id }: Message) => Effect.zipRight(write(id), Effect.ignore(sql`SELECT 1 / 0`))
          const worker = await consume(queue, handler, { ...quick, inbox: true, attempts: 2 })
          expect((await dead(queue))[0]!.reason).toMatch(/^Attempt 2 of 2 failed: StorageError/)
          expect(worker.runs).toHaveLength(2)
          expect(await rows()).toEqual([])
        },
        onPostgres()
      ))
  })
}
