import { AckPolicy, type ConsumerConfig, jetstream, jetstreamManager, type StreamConfig } from "@nats-io/jetstream"
import { connect as connectNats, headers } from "@nats-io/transport-node"
import { type ConfirmChannel, connect as connectAmqp, type GetMessage } from "amqplib"
import { Queue } from "bullmq"
import type { TestQueue } from "effect-idempotency/testing"
import { Redis } from "ioredis"
import { type Server, startNats, startRabbitMq, startRedis } from "../../../scripts/servers/index.js"
import { dialer } from "../../../src/brokers/amqp/connection.js"
import { makeTransport as amqpTransport } from "../../../src/brokers/amqp/transport.js"
import { makeTransport as bullMqTransport } from "../../../src/brokers/bullmq/transport.js"
import { makeTransport as natsTransport } from "../../../src/brokers/nats/transport.js"
import { unique } from "../../support/storages.js"
import type { consumers } from "./consumers.js"

/** A broker's server, and what a producer or an operator does there with the broker's own client. */
export interface Broker {
  readonly name: keyof typeof consumers
  readonly server: Server
  /** Makes a queue with the broker's default settings. Its name is its topic. */
  readonly declare: (queue?: string) => Promise<string>
  /** Sends a plain message: a Buffer as it is, and anything else as JSON. */
  readonly send: (queue: string, body: unknown, more?: { id?: string; traceparent?: string }) => Promise<unknown>
  /** Messages that are neither acked nor dead. RabbitMQ knows only once no consumer is left. */
  readonly pending: (queue: string) => Promise<number>
  readonly deadLetters: (queue: string) => Promise<Array<{ body: string; reason: string }>>
  /** A new queue that soon takes an unsettled message back, and the transport that its consumer would use. */
  readonly underTest: () => Promise<Pick<TestQueue, "transport" | "redeliveryTimeout"> & { queue: string }>
  readonly stop: () => Promise<void>
}

const bytesOf = (body: unknown) => (Buffer.isBuffer(body) ? body : Buffer.from(JSON.stringify(body)))

export const bullMq = async () => {
  const server = await startRedis({ appendOnly: true })
  const connection = new Redis(server.url, { maxRetriesPerRequest: null }).on("error", () => {})
  connection.setMaxListeners(0)
  const queues = new Map<string, Queue>()
  const queueOf = (name: string) => {
    if (!queues.has(name))
      queues.set(
        name,
        new Queue(name, { connection }).on("error", () => {})
      )
    return queues.get(name)!
  }
  const broker: Broker = {
    name: "bullmq",
    server,
    declare: async (queue = unique()) => queue,
    send: async (queue, body, { id, traceparent } = {}) => {
      const options = {
        ...(id && { jobId: id }),
        ...(traceparent && { telemetry: { metadata: JSON.stringify({ traceparent }) } })
      }
      if (!Buffer.isBuffer(body)) return queueOf(queue).add("job", body, options)
      // JSON that only a producer in another language could write.
      const job = await queueOf(queue).add("job", null, { ...options, delay: 3_600_000 })
      await connection.hset(queueOf(queue).toKey(job.id!), "data", body)
      return job.promote()
    },
    pending: (queue) => queueOf(queue).getJobCountByTypes("waiting", "active", "delayed"),
    deadLetters: async (queue) =>
      (await queueOf(queue).getFailed()).map((job) => ({ body: JSON.stringify(job.data), reason: job.failedReason! })),
    underTest: async () => {
      const [queue, worker] = [unique(), { connection: { url: server.url }, lockDuration: 8000, stalledInterval: 1000 }]
      return { queue, transport: bullMqTransport(queue, worker), redeliveryTimeout: "8 seconds" }
    },
    stop: () => (connection.disconnect(), server.stop())
  }
  return { ...broker, connection, queueOf }
}

export const nats = async (config?: string) => {
  const server = await startNats(config)
  const connection = await connectNats({ servers: server.url, maxReconnectAttempts: -1, reconnectTimeWait: 100 })
  const js = jetstream(connection, { timeout: 60_000 })
  const manager = await jetstreamManager(connection, { timeout: 60_000 })
  const addConsumer = (stream: string, config: Partial<ConsumerConfig> = {}) =>
    manager.consumers.add(stream, { durable_name: "c", ack_policy: AckPolicy.Explicit, ...config })
  const declare = async (queue = unique(), consumer?: Partial<ConsumerConfig>, stream?: Partial<StreamConfig>) => {
    await manager.streams.add({ ...stream, name: queue, subjects: [queue, `${queue}.>`] })
    await addConsumer(queue, consumer)
    return queue
  }
  const stored = async (stream: string) => {
    if (!(await manager.streams.names().next()).includes(stream)) return []
    const { messages } = (await manager.streams.info(stream)).state
    return Promise.all(
      Array.from({ length: messages }, async (_, n) => (await manager.streams.getMessage(stream, { seq: n + 1 }))!)
    )
  }
  const broker: Broker = {
    name: "nats",
    server,
    declare,
    send: (queue, body, { id, traceparent } = {}) => {
      const head = headers()
      if (traceparent) head.set("Traceparent", traceparent)
      return js.publish(queue, bytesOf(body), { headers: head, ...(id && { msgID: id }) })
    },
    pending: async (queue) => {
      const info = await manager.consumers.info(queue, "c")
      return info.num_pending + info.num_ack_pending
    },
    deadLetters: async (queue) =>
      (await stored(`${queue}_DEAD_LETTERS`)).map((letter) => ({
        body: letter.string(),
        reason: letter.header?.get("Idempotency-Error")
      })),
    underTest: async () => {
      const queue = await declare(undefined, { ack_wait: 8e9 })
      const transport = natsTransport({ connection: { servers: server.url }, stream: queue, consumer: "c" })
      return { queue, transport, redeliveryTimeout: "8 seconds" }
    },
    stop: () => connection.close().then(server.stop)
  }
  return { ...broker, declare, addConsumer, connection, js, manager, stored }
}

/** RabbitMQ 4's default, which older servers have to be told. */
export const quorum = { "x-queue-type": "quorum", "x-delivery-limit": 20 }

export const rabbitMq = async () => {
  const server = await startRabbitMq()
  const open = async () => (await connectAmqp(server.url, { noDelay: true })).on("error", () => {})
  const model = await open()
  const onChannel = async <A>(use: (channel: ConfirmChannel) => Promise<A>) => {
    const channel = (await model.createConfirmChannel()).on("error", () => {})
    try {
      const result = await use(channel)
      await channel.waitForConfirms()
      return result
    } finally {
      await channel.close().catch(() => {})
    }
  }
  const declare = async (queue = unique(), settings: object = quorum) =>
    (await onChannel((channel) => channel.assertQueue(queue, { arguments: settings }))).queue
  const taken = new Map<string, Array<GetMessage>>()
  /** Every message that has reached a queue so far. */
  const takeAll = async (queue: string): Promise<Array<GetMessage>> => {
    const all = taken.get(queue) ?? []
    taken.set(queue, all)
    const own = await open()
    try {
      const channel = (await own.createChannel()).on("error", () => {})
      for (let message; (message = await channel.get(queue, { noAck: true }));) all.push(message)
      return all
    } catch (error) {
      // RabbitMQ 3.10 ends a connection that asks a quorum queue while it is being declared.
      return (error as { code?: number }).code === 404 ? all : await takeAll(queue)
    } finally {
      await own.close().catch(() => {})
    }
  }
  const broker: Broker = {
    name: "amqp",
    server,
    declare,
    send: (queue, body, { id, traceparent } = {}) =>
      onChannel(async (channel) =>
        channel.sendToQueue(queue, bytesOf(body), {
          persistent: true,
          headers: { traceparent },
          ...(id && { messageId: id })
        })
      ),
    pending: async (queue) => {
      const { consumerCount, messageCount } = await onChannel((channel) => channel.checkQueue(queue))
      return consumerCount > 0 ? Number.NaN : messageCount
    },
    deadLetters: async (queue) =>
      (await takeAll(`${queue}.dead-letters`)).map(({ content, properties }) => ({
        body: content.toString(),
        reason: properties.headers?.["x-idempotency-error"]
      })),
    underTest: async () => {
      const queue = await declare()
      return { queue, transport: amqpTransport(dialer({ connection: server.url }), queue, undefined) }
    },
    stop: server.stop
  }
  return { ...broker, declare, onChannel, takeAll, control: server.control }
}
