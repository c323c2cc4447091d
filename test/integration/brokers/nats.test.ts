import { AckPolicy, StorageType } from "@nats-io/jetstream"
import { connect, headers, nanos } from "@nats-io/transport-node"
import { Duration, Effect, Schema } from "effect"
import { InFlight } from "effect-idempotency"
import * as Nats from "effect-idempotency/nats"
import { describe, it } from "vitest"
import { unique } from "../../support/storages.js"
import { nats } from "./brokers.js"
import { consumerContract } from "./consumerContract.js"
import { counted, encoded, onStage, quick, type Stage, until } from "./harness.js"
import { publisherContract, queuesNoRetries } from "./publisherContract.js"
import { survivesRestart } from "./restart.js"
import { shareServers } from "./servers.js"

const { broker, postgres } = shareServers(() => nats())

consumerContract(broker, postgres)
publisherContract(broker, postgres)

describe.concurrent("JetStream", () => {
  it("runs nothing when finished messages are delivered again, with or without Nats-Msg-Id", ({ expect }) =>
    onStage(broker(), async ({ consume, run }) => {
      const stream = await broker().declare()
      await broker().send(stream, 1)
      await broker().send(stream, 2, { id: "m-2" })
      const first = await consume(stream)
      await first.ran(2)
      await first.finish()

      await broker().manager.consumers.delete(stream, "c")
      await broker().addConsumer(stream)
      const second = await consume(stream)
      await until("both are skipped", () => counted("replays", stream) === 2)
      await second.finish()
      expect(second.runs).toEqual([])
      for (const id of ["1", "m-2"]) expect(await run(second.layer.inspect(id))).toMatchObject([{ state: "processed" }])
    }))

  it("runs sequence 1 again in a stream that was made anew", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const stream = unique()
      for (const n of [1, 2]) {
        await broker().send(await broker().declare(stream), n)
        const worker = await consume(stream)
        await worker.ran(1)
        await worker.close()
        expect(worker.runs).toMatchObject([{ payload: n, raw: { seq: 1 } }])
        await broker().manager.streams.delete(stream)
      }
    }))

  it("spends no delivery on holds, failures or a wait past ack_wait", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const stream = await broker().declare(undefined, { max_deliver: 2, ack_wait: nanos(8000) })
      await broker().send(stream, 1)
      const script = [
        Effect.fail(new InFlight({ key: "inner", retryAfter: Duration.seconds(9) })),
        Effect.fail("passing"),
        Effect.fail("passing")
      ]
      const worker = await consume(stream, () => script.shift() ?? Effect.void, quick)
      await worker.ran(4)
      await worker.finish()
      expect((await broker().manager.consumers.info(stream, "c")).delivered.consumer_seq).toBe(1)
    }))

  it("dead-letters a message that it must give back on its last delivery", ({ expect }) =>
    onStage(broker(), async ({ consume, dead }) => {
      const stream = await broker().declare(undefined, { max_deliver: 1 })
      await broker().send(stream, 1)
      const worker = await consume(stream, () => Effect.never, { grace: "10 millis" })
      await worker.ran(1)
      await worker.close()
      expect(await dead(stream)).toEqual([{ body: "1", reason: expect.stringContaining("max_deliver") }])
    }))

  it("dead-letters bytes that are not JSON with their headers, even at max_payload", ({ expect }) =>
    onStage(broker(), async ({ consume, dead }) => {
      const stream = await broker().declare()
      const head = headers()
      head.set("Tenant", "t-1")
      await broker().js.publish(`${stream}.a`, Buffer.of(0x22, 0xff, 0x22), {
        headers: head,
        msgID: "m",
        expect: { streamName: stream }
      })
      await broker().js.publish(stream, Buffer.alloc(broker().connection.info!.max_payload - 20))
      const worker = await consume(stream)
      await dead(stream, 2)
      await worker.finish()
      const letter = (await broker().stored(`${stream}_DEAD_LETTERS`)).find(({ data }) => data.length === 3)!
      expect(letter.subject).toBe(`dead-letters.${stream}.c`)
      const notes = ["Tenant", "Idempotency-Error", "Idempotency-Subject", "Idempotency-Msg-Id"].map((name) =>
        letter.header.get(name)
      )
      expect(notes).toEqual(["t-1", "The message is not JSON in UTF-8", `${stream}.a`, "m"])
    }))

  it("holds a dead letter until a stream takes the chosen subject", ({ expect }) =>
    onStage(broker(), async ({ consume, logs }) => {
      const [stream, morgue] = [await broker().declare(), unique()]
      await broker().send(stream, 1)
      const worker = await consume(stream, () => Effect.fail("no"), { attempts: 1, deadLetters: morgue })
      await until("it says so", () => logs.some((line) => line.includes("no stream takes the subject")))
      expect(await broker().pending(stream)).toBe(1)
      await broker().declare(morgue)
      await until("it is stored", async () => (await broker().stored(morgue)).length === 1)
      await worker.finish()
      expect(worker.runs).toHaveLength(1)
    }))

  it("reads bytes over a connection of the caller's, which stays open", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const stream = await broker().declare(undefined, { max_batch: 1, max_expires: nanos(2000) })
      await broker().send(stream, Buffer.of(1, 2))
      const options = { connection: broker().connection, format: "bytes", payload: Schema.Uint8ArrayFromSelf }
      const worker = await consume(stream, undefined, options)
      await worker.ran(1)
      await worker.finish()
      expect([...(worker.payloads()[0] as Uint8Array)]).toEqual([1, 2])
      expect(broker().connection.isClosed()).toBe(false)
    }))

  it("refuses a consumer that is missing, or whose acks are not explicit", ({ expect }) =>
    onStage(broker(), async ({ consume }) => {
      const stream = await broker().declare(undefined, { ack_policy: AckPolicy.All })
      await expect(consume(stream)).rejects.toThrow('its ack_policy is "all"')
      await expect(consume(stream, undefined, { consumer: "other" })).rejects.toThrow("consumer not found")
    }))

  it("publishes one id to two subjects of a stream, but not twice to one", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const stream = await broker().declare()
      const outcomes = await (await publisher())(...["a", "b", "a"].map((leaf) => encoded(`${stream}.${leaf}`, "m")))
      expect(outcomes).toEqual(["confirmed", "confirmed", "confirmed"])
      expect(await broker().stored(stream)).toHaveLength(2)
    }))

  it("drops a repeat of one outbox row, but not another row with its id", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const stream = await broker().declare()
      await (
        await publisher()
      )(...["1-a", "1-a", "2-a"].map((dedupeId) => ({ ...encoded(stream, "m"), dedupeId })))
      expect(await broker().stored(stream)).toHaveLength(2)
    }))

  /** Stands in for a replicated stream that remembers the ids of messages which it refused. */
  const forgetfulStream = async (subject: string) => {
    const stream = { isFull: true, stored: [] as Array<string> }
    broker().connection.subscribe(subject, {
      callback: (_, message) => {
        const duplicate = stream.isFull || message.headers!.has("Nats-Msg-Id")
        const seq = duplicate ? 0 : stream.stored.push(message.string())
        message.respond(JSON.stringify({ stream: "S", seq, duplicate }))
      }
    })
    await broker().connection.flush()
    return stream
  }

  it("takes sequence 0 for no confirmation, and gets the message through once there is room", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const [message, publish] = [encoded(unique(), "m"), await publisher()]
      const stream = await forgetfulStream(message.topic)
      expect(await publish(message)).toMatchObject([{ _tag: "Unavailable" }])
      stream.isFull = false
      expect([await publish(message), stream.stored]).toEqual([["confirmed"], [message.body]])
    }))

  it("keeps a message whose dead letter is answered with sequence 0, until it is stored", ({ expect }) =>
    onStage(broker(), async ({ consume, logs }) => {
      const [source, deadLetters] = [await broker().declare(), unique()]
      const morgue = await forgetfulStream(deadLetters)
      await broker().send(source, 1)
      const worker = await consume(source, () => Effect.fail("no"), { attempts: 1, deadLetters })
      await worker.ran(1)
      await until(
        "it is held or gone",
        async () => logs.join().includes("sequence 0") || (await broker().pending(source)) === 0
      )
      morgue.isFull = false
      await worker.finish()
      expect(morgue.stored).toEqual(["1"])
    }))

  it("blames no message for a sealed stream", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const stream = await broker().declare()
      await broker().manager.streams.update(stream, { sealed: true } as never)
      expect(await (await publisher())(encoded(stream, "m"))).toMatchObject([{ _tag: "Unavailable" }])
    }))

  // The client's own timeout ends a publish, but leaves its bytes in the socket's buffer.
  it.for([5000, 20])(
    "queues no retries on a connection of the caller's, with a timeout of %i ms",
    (timeout, { onTestFinished }) =>
      onStage(broker(), (stage) =>
        queuesNoRetries(broker(), stage, async (servers) => {
          const connection = await connect({ servers })
          onTestFinished(() => connection.close())
          return Nats.layerPublisher({ connection, jetstream: { timeout } })
        })
      )
  )

  it("blames a message that is too large, or that only an ordinary subscriber answers", ({ expect }) =>
    onStage(broker(), async ({ publisher }) => {
      const [stream, service] = [unique(), unique()]
      await broker().manager.streams.add({ name: stream, subjects: [stream], max_msg_size: 1000 })
      broker().connection.subscribe(service, { callback: (_, message) => void message.respond("{}") })
      await broker().connection.flush()
      const outcomes = await (
        await publisher()
      )(
        encoded(stream, "server", "x".repeat(2 ** 20)),
        encoded(stream, "stream", "x".repeat(1000)),
        encoded(service, "service"),
        encoded(`${stream}.*`, "wildcard"),
        encoded(stream, "fine")
      )
      expect(outcomes).toMatchObject([...Array.from({ length: 4 }, () => ({ _tag: "Unsendable" })), "confirmed"])
    }))
})

describe.concurrent("a JetStream account with limits", () => {
  const inAccount = async (
    limits: string,
    body: (account: Awaited<ReturnType<typeof nats>>, stage: Stage) => Promise<unknown>
  ) => {
    const account = await nats(
      `accounts { A { jetstream { ${limits} }, users: [{ user: a, password: a }] } }\nno_auth_user: a`
    )
    await onStage(account, (stage) => body(account, stage)).finally(account.stop)
  }

  it("is an outage at its quota, and takes the message once there is room", ({ expect }) =>
    inAccount("max_file: 64KB", async (account, { publisher }) => {
      const [stream, publish] = [await account.declare(), await publisher()]
      const send = async (n: number) => (await publish(encoded(stream, `m-${n}`, "x".repeat(20_000))))[0]
      const outcomes = []
      for (let n = 0; n < 6; n++) outcomes.push(await send(n))
      expect(outcomes.at(-1)).toMatchObject({ _tag: "Unavailable", message: expect.stringContaining("limits") })
      await account.manager.streams.purge(stream)
      expect(await send(6)).toBe("confirmed")
    }))

  it.for([
    ["max_file: 1GB, max_bytes_required: true", StorageType.File],
    ["max_file: 1300KB, max_bytes_required: true", StorageType.File],
    ["max_file: 0, max_mem: 3MB, max_bytes_required: true", StorageType.Memory]
  ] as const)("stores dead letters with %s", ([limits, storage], { expect }) =>
    inAccount(limits, async (account, { consume, logs }) => {
      const stream = await account.declare(undefined, undefined, { storage, max_bytes: 2 ** 20 })
      for (const n of [1, 2, 3]) await account.send(stream, n)
      await consume(stream, () => Effect.fail("no"), { attempts: 1 })
      const isHeld = () => logs.join().includes("could not be stored")
      await until("they are stored or held", async () => isHeld() || (await account.deadLetters(stream)).length === 3)
      expect((await account.deadLetters(stream)).map(({ body }) => body).sort()).toEqual(["1", "2", "3"])
    })
  )

  it("keeps old dead letters when their stream is full, and holds the new one", ({ expect }) =>
    inAccount("max_file: 1GB, max_bytes_required: true", async (account, { consume, logs }) => {
      const stream = await account.declare(undefined, undefined, { max_bytes: 2 ** 16 })
      await consume(stream, () => Effect.fail("no"), { attempts: 1 })
      const isHeld = () => logs.join().includes("could not be stored")
      const letters = async () => (await account.deadLetters(stream)).map(({ body }) => body[1])
      for (const letter of ["a", "b"]) {
        await account.send(stream, letter.repeat(40_000))
        await until("it is stored or held", async () => isHeld() || (await letters()).includes(letter))
      }
      expect(await letters()).toEqual(["a"])
      expect(await account.pending(stream)).toBe(1)
    }))
})

survivesRestart(broker, () => broker().declare())
