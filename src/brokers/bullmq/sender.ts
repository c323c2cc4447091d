import type { Queue, QueueOptions } from "bullmq"
import * as Either from "effect/Either"
import type { Encoded, Outcome } from "../../outbox/Publisher.js"
import { Reopening } from "../shared/promises.js"
import { brokerId, envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"
import { Queues } from "./Queues.js"

// With its "@", a job's id is never an integer, nor the name of one of the queue's own keys, such as "meta".
const toJob = (message: Encoded): Parameters<Queue["addBulk"]>[0][number] => ({
  name: envelopeMark,
  data: message.body,
  opts: { jobId: brokerId(message) }
})

// A Worker throws on a job that it cannot parse, before any handler sees it.
const isJson = (text: string): boolean => Either.isRight(Either.try(() => JSON.parse(text)))

export const openSender = (options: QueueOptions): Sender => {
  // BullMQ's own default keeps every completed job for ever.
  const defaultJobOptions = { removeOnComplete: { count: 1000 }, ...options.defaultJobOptions }
  const sizeLimit = defaultJobOptions.sizeLimit || Infinity
  const current = new Reopening(async (lost) => new Queues({ ...options, defaultJobOptions }, lost))

  const refusal = ({ body, topic }: Encoded): Outcome | undefined => {
    if (topic.includes(":"))
      return unsendable(`A BullMQ queue's name cannot hold ":", as ${JSON.stringify(topic)} does`)
    if (!isJson(body)) return unsendable("The body is not JSON")
    return Buffer.byteLength(body) > sizeLimit
      ? unsendable(`The job is over sizeLimit (${sizeLimit} bytes)`)
      : undefined
  }

  return {
    send: async (messages, givenUp) => {
      const queues = await current.get()
      givenUp.addEventListener("abort", () => queues.abandon())
      const add = (topic: string, group: ReadonlyArray<Encoded>): Promise<Outcome> =>
        queues.add(topic, group.map(toJob)).then(() => "confirmed", unavailable)
      const refusals = messages.map(refusal)
      const byTopic = new Map<string, Array<Encoded>>()
      for (const message of messages.filter((_, index) => refusals[index] === undefined)) {
        if (!byTopic.has(message.topic)) byTopic.set(message.topic, [])
        byTopic.get(message.topic)!.push(message)
      }
      const added = new Map([...byTopic].map(([topic, group]) => [topic, add(topic, group)]))
      return Promise.all(messages.map(({ topic }, index) => refusals[index] ?? added.get(topic)!))
    },
    probe: () => current.get().then((queues) => queues.probe()),
    close: () => current.end((queues) => queues.close())
  }
}
