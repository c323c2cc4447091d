import type { Queue, QueueOptions } from "bullmq"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import type { Encoded, Outcome } from "../../outbox/Publisher.js"
import { brokerId, envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"
import { reopening } from "../shared/reopening.js"
import { openQueues, type Queues } from "./Queues.js"

// With its "@", a job's id is never an integer, nor the name of one of the queue's own keys, such as "meta".
const toJob = (message: Encoded): Parameters<Queue["addBulk"]>[0][number] => ({
  name: envelopeMark,
  data: message.body,
  opts: { jobId: brokerId(message) }
})

// A Worker throws on a job that it cannot parse, before any handler sees it.
const isJson = (text: string): boolean => Either.isRight(Either.try(() => JSON.parse(text)))

export const openSender = (options: QueueOptions): Effect.Effect<Sender, never, Scope.Scope> => {
  // BullMQ's own default keeps every completed job for ever.
  const defaultJobOptions = { removeOnComplete: { count: 1000 }, ...options.defaultJobOptions }
  const sizeLimit = defaultJobOptions.sizeLimit || Infinity

  const refusal = ({ body, topic }: Encoded): Outcome | undefined => {
    if (topic.includes(":"))
      return unsendable(`A BullMQ queue's name cannot hold ":", as ${JSON.stringify(topic)} does`)
    if (!isJson(body)) return unsendable("The body is not JSON")
    return Buffer.byteLength(body) > sizeLimit
      ? unsendable(`The job is over sizeLimit (${sizeLimit} bytes)`)
      : undefined
  }

  const send = Effect.fnUntraced(function* (queues: Queues, messages: ReadonlyArray<Encoded>) {
    const refusals = messages.map(refusal)
    const byTopic = new Map<string, Array<Encoded>>()
    for (const message of messages.filter((_, index) => refusals[index] === undefined)) {
      if (!byTopic.has(message.topic)) byTopic.set(message.topic, [])
      byTopic.get(message.topic)!.push(message)
    }
    const add = ([topic, group]: [string, Array<Encoded>]): Effect.Effect<[string, Outcome]> =>
      Effect.match(queues.add(topic, group.map(toJob)), {
        onSuccess: () => [topic, "confirmed"],
        onFailure: (error) => [topic, unavailable(error)]
      })
    const added = new Map(yield* Effect.forEach(byTopic, add, { concurrency: "unbounded" }))
    return messages.map(({ topic }, index) => refusals[index] ?? added.get(topic)!)
  })

  return Effect.map(
    reopening((lost) => openQueues({ ...options, defaultJobOptions }, lost)),
    (current) => ({
      send: (messages) =>
        Effect.flatMap(current, (queues) => Effect.onInterrupt(send(queues, messages), () => queues.abandon)),
      probe: Effect.flatMap(current, ({ probe }) => probe)
    })
  )
}
