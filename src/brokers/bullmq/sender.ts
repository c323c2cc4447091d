import { Queue, type QueueOptions } from "bullmq"
import type { Encoded, Outcome } from "../../outbox/Publisher.js"
import { bestEffort, patience, Reopening, within } from "../shared/promises.js"
import { brokerId, envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"

interface Open {
  readonly add: (messages: ReadonlyArray<Encoded>) => Promise<unknown>
  readonly close: () => Promise<unknown>
}

// With its "@", a job's id is never an integer, nor the name of one of the queue's own keys, such as "meta".
const toJob = (message: Encoded): Parameters<Queue["addBulk"]>[0][number] => ({
  name: envelopeMark,
  data: JSON.parse(message.body),
  opts: { jobId: brokerId(message) }
})

/** A Queue for the life of one connection. Left alone, the client would keep every add waiting through an outage. */
const openQueue = async (name: string, options: QueueOptions, lost: () => void): Promise<Open> => {
  const queue = new Queue(name, options)
  const waiting = new Set<(error: unknown) => void>()
  const close = (): Promise<unknown> => bestEffort(queue.getBackend().close(true))
  const whileConnected = <A>(work: Promise<A>): Promise<A> =>
    new Promise((resolve, reject) => {
      waiting.add(reject)
      work.then(resolve, reject).finally(() => waiting.delete(reject))
    })
  const fail = (error: unknown): void => {
    lost()
    for (const reject of waiting) reject(error)
    void close()
  }
  queue.on("error", fail).on("ioredis:close", () => fail(new Error("The connection to Redis closed")))
  try {
    await within(patience, whileConnected(queue.waitUntilReady()))
  } catch (error) {
    await close()
    throw error
  }
  return { add: (messages) => whileConnected(queue.addBulk(messages.map(toJob))), close }
}

export const openSender = (options: QueueOptions): Sender => {
  // BullMQ's own default keeps every completed job for ever.
  const defaultJobOptions = { removeOnComplete: { count: 1000 }, ...options.defaultJobOptions }
  const sizeLimit = defaultJobOptions.sizeLimit || Infinity
  const queues = new Map<string, Reopening<Open>>()

  const add = (topic: string, messages: ReadonlyArray<Encoded>): Promise<Outcome> => {
    const queue =
      queues.get(topic) ?? new Reopening((lost) => openQueue(topic, { ...options, defaultJobOptions }, lost))
    queues.set(topic, queue)
    return queue
      .get()
      .then((open) => open.add(messages))
      .then(() => "confirmed", unavailable)
  }

  const refusal = ({ body, topic }: Encoded): Outcome | undefined => {
    if (topic.includes(":"))
      return unsendable(`A BullMQ queue's name cannot hold ":", as ${JSON.stringify(topic)} does`)
    return Buffer.byteLength(body) > sizeLimit
      ? unsendable(`The job is over sizeLimit (${sizeLimit} bytes)`)
      : undefined
  }

  return {
    send: (messages) => {
      const refusals = messages.map(refusal)
      const byTopic = new Map<string, Array<Encoded>>()
      for (const message of messages.filter((_, index) => refusals[index] === undefined)) {
        if (!byTopic.has(message.topic)) byTopic.set(message.topic, [])
        byTopic.get(message.topic)!.push(message)
      }
      const added = new Map([...byTopic].map(([topic, group]) => [topic, add(topic, group)]))
      return Promise.all(messages.map(({ topic }, index) => refusals[index] ?? added.get(topic)!))
    },
    close: () => Promise.all([...queues.values()].map((queue) => queue.end((open) => open.close())))
  }
}
