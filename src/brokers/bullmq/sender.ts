import { Queue, type QueueOptions } from "bullmq"
import type { Encoded, Outcome } from "../../outbox/Publisher.js"
import { bestEffort, patience, Reopening, within } from "../shared/promises.js"
import { brokerId, envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"

export const openSender = (options: QueueOptions): Sender => {
  // BullMQ's own default keeps every completed job for ever.
  const defaultJobOptions = { removeOnComplete: { count: 1000 }, ...options.defaultJobOptions }
  const { sizeLimit = Infinity } = defaultJobOptions
  const queues = new Map<string, Reopening<Queue>>()

  const open = async (name: string): Promise<Queue> => {
    const queue = new Queue(name, { ...options, defaultJobOptions })
    // Later errors reach the caller through the commands that they fail.
    const failed = new Promise<never>((_, reject) => queue.on("error", reject))
    try {
      await within(patience, Promise.race([queue.waitUntilReady(), failed]))
      return queue
    } catch (error) {
      await bestEffort(queue.getBackend().close(true))
      throw error
    }
  }

  const add = async (topic: string, messages: ReadonlyArray<Encoded>): Promise<Outcome> => {
    if (!queues.has(topic)) queues.set(topic, new Reopening(() => open(topic)))
    try {
      const queue = await queues.get(topic)!.get()
      // With its "@", an id is never an integer, nor the name of one of the queue's own keys, such as "meta".
      await queue.addBulk(
        messages.map((message) => ({
          name: envelopeMark,
          data: JSON.parse(message.body) as unknown,
          opts: { jobId: brokerId(message) }
        }))
      )
      return "confirmed"
    } catch (error) {
      return unavailable(error)
    }
  }

  const refusal = ({ body, topic }: Encoded): Outcome | undefined => {
    if (topic.includes(":"))
      return unsendable(`A BullMQ queue's name cannot hold ":", as ${JSON.stringify(topic)} does`)
    return Buffer.byteLength(body) > sizeLimit
      ? unsendable(`The job is over sizeLimit (${sizeLimit} bytes)`)
      : undefined
  }

  const close = (queue: Queue): Promise<unknown> => queue.getBackend().close(true)

  return {
    send: (messages) => {
      const refusals = messages.map(refusal)
      const byTopic = new Map<string, Array<Encoded>>()
      for (const message of messages.filter((_, index) => refusals[index] === undefined)) {
        if (byTopic.get(message.topic)?.push(message) === undefined) byTopic.set(message.topic, [message])
      }
      const added = new Map([...byTopic].map(([topic, group]) => [topic, add(topic, group)]))
      return Promise.all(messages.map(({ topic }, index) => refusals[index] ?? added.get(topic)!))
    },
    close: () => Promise.all([...queues.values()].map((queue) => queue.end(close)))
  }
}
