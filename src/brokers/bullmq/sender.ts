import { isRedisInstance, Queue, type QueueOptions } from "bullmq"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as FiberId from "effect/FiberId"
import { siblingQueue } from "../../compat/bullmq.js"
import type { Encoded, Outcome } from "../../outbox/Publisher.js"
import { textOf } from "../shared/BrokerError.js"
import { bestEffort, inTime } from "../shared/patience.js"
import { brokerId, envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"
import type { Open } from "../shared/reopening.js"

const maxCachedQueues = 1000

// With its "@", a job's id is never an integer, nor the name of one of the queue's own keys, such as "meta".
const toJob = (message: Encoded): Parameters<Queue["addBulk"]>[0][number] => ({
  name: envelopeMark,
  data: message.body,
  opts: { jobId: brokerId(message) }
})

// A Worker throws on a job that it cannot parse, before any handler sees it.
const isJson = (text: string): boolean => Either.isRight(Either.try(() => JSON.parse(text)))

const refusal = ({ body, topic }: Encoded, sizeLimit: number): Outcome | undefined => {
  if (topic.includes(":")) return unsendable(`A BullMQ queue's name cannot hold ":", as ${JSON.stringify(topic)} does`)
  if (!isJson(body)) return unsendable("The body is not JSON")
  return Buffer.byteLength(body) > sizeLimit ? unsendable(`The job is over sizeLimit (${sizeLimit} bytes)`) : undefined
}

/** Adds jobs to every topic's Queue over one connection. A client of the caller's reconnects by itself, so that is kept. */
export const openSender = (given: QueueOptions): Open<Sender> =>
  Effect.fnUntraced(function* (lost) {
    // BullMQ's own default keeps every completed job for ever.
    const options = { ...given, defaultJobOptions: { removeOnComplete: { count: 1000 }, ...given.defaultJobOptions } }
    const isShared = isRedisInstance(options.connection)
    // This Queue only owns the connection, and writes nothing.
    const owner = new Queue("effect-idempotency", { ...options, skipMetasUpdate: true })
    const backend = owner.getBackend()
    const cache = new Map<string, Queue>()
    // The topics with an add that the client may still hold.
    const unanswered = new Set<string>()
    // Left alone, the client would keep each command waiting through an outage.
    let outage = Deferred.unsafeMake<never, unknown>(FiberId.none)
    let isDown = false

    const onDown = (error: unknown, isForGood = !isShared): void => {
      isDown = true
      Deferred.unsafeDone(outage, Effect.fail(error))
      if (isForGood) lost()
    }
    backend.on("ready", () => {
      if (isDown) [outage, isDown] = [Deferred.unsafeMake(FiberId.none), false]
    })
    owner.on("error", (error) => isShared || onDown(error))
    owner.on("ioredis:close", () => onDown(new Error("The connection to Redis closed")))
    yield* Effect.addFinalizer(() => (onDown(new Error("the Layer is closed")), bestEffort(() => backend.close(true))))

    const ask = (command: () => Promise<unknown>): Effect.Effect<unknown, unknown> =>
      Effect.suspend(() =>
        isDown
          ? outage
          : Effect.raceFirst(Effect.interruptible(Effect.tryPromise(command)), Effect.interruptible(outage))
      )
    // Giving up on a client of the caller's, and asking again, would only add to its queue and its listeners.
    const bounded = (answer: Effect.Effect<unknown, unknown>): typeof answer => (isShared ? answer : inTime(answer))
    const ready = bounded(Effect.tryPromise(() => owner.waitUntilReady()))
    yield* Effect.forkScoped(Effect.catchAll(ready, (error) => Effect.sync(() => onDown(error, true))))

    const queueOf = (topic: string): Queue => {
      if (cache.has(topic)) return cache.get(topic)!
      if (cache.size >= maxCachedQueues) cache.clear()
      return cache.set(topic, siblingQueue(owner, topic, options)).get(topic)!
    }

    // Ending a connection of the Layer's own frees what it holds.
    const abandon = Effect.sync(() => void (isShared || onDown(new Error("Redis did not answer"))))

    // Redis answers in order, but in a cluster each topic has its node.
    const probe = Effect.gen(function* () {
      yield* ask(() => backend.waitUntilReady())
      for (const topic of unanswered) {
        // After `commandTimeout` the client keeps a command. Any other error is an answer, or means an emptied queue.
        const answered = (): Promise<unknown> =>
          queueOf(topic)
            .isPaused()
            .catch((error: unknown) => (textOf(error).includes("timed out") ? Promise.reject(error) : undefined))
        yield* Effect.tapError(bounded(ask(answered)), () => abandon)
        unanswered.delete(topic)
      }
    })

    const add = ([topic, group]: [string, Array<Encoded>]): Effect.Effect<[string, Outcome]> =>
      ask(() => (unanswered.add(topic), queueOf(topic).addBulk(group.map(toJob)))).pipe(
        Effect.match({
          onSuccess: () => (unanswered.delete(topic), [topic, "confirmed"]),
          onFailure: (error) => [topic, unavailable(error)]
        })
      )

    const send = Effect.fnUntraced(function* (messages: ReadonlyArray<Encoded>) {
      const refusals = messages.map((message) => refusal(message, options.defaultJobOptions.sizeLimit || Infinity))
      const byTopic = new Map<string, Array<Encoded>>()
      for (const message of messages.filter((_, index) => refusals[index] === undefined)) {
        if (!byTopic.has(message.topic)) byTopic.set(message.topic, [])
        byTopic.get(message.topic)!.push(message)
      }
      const added = new Map(yield* Effect.forEach(byTopic, add, { concurrency: "unbounded" }))
      return messages.map(({ topic }, index) => refusals[index] ?? added.get(topic)!)
    })

    return { send: (messages) => Effect.onInterrupt(send(messages), () => abandon), probe }
  })
