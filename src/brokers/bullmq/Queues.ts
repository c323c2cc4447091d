import {
  type IQueueBackend,
  isRedisInstance,
  Job,
  type JobJson,
  Queue,
  type QueueOptions,
  type RedisQueueBackend
} from "bullmq"
import { textOf } from "../shared/BrokerError.js"
import { bestEffort, Lifeline, patience, within } from "../shared/promises.js"

type Jobs = Parameters<Queue["addBulk"]>[0]

const maxCachedQueues = 1000

/** A job whose data is JSON text already. Parsing it for BullMQ to write again would round large integers. */
class TextJob extends Job {
  override asJSON(): JobJson {
    return { ...super.asJSON(), data: this.data }
  }
}

class TextQueue extends Queue {
  protected override get Job(): typeof Job {
    return TextJob as typeof Job
  }
}

/** Every topic's Queue, over one connection. Left alone, the client would keep each add waiting through an outage. */
export class Queues {
  readonly #options: QueueOptions
  readonly #lost: () => void
  readonly #isShared: boolean
  readonly #backend: IQueueBackend
  readonly #lifeline = new Lifeline()
  readonly #cache = new Map<string, Queue>()
  /** The topics with an add that the client may still hold. */
  readonly #unanswered = new Set<string>()

  /** Calls `lost` once it is of no more use. A client of the caller's reconnects by itself, so that is kept. */
  constructor(options: QueueOptions, lost: () => void) {
    this.#options = options
    this.#lost = lost
    this.#isShared = isRedisInstance(options.connection)
    // This Queue only owns the connection, and writes nothing.
    const owner = new Queue("effect-idempotency", { ...options, skipMetasUpdate: true })
    this.#backend = owner.getBackend()
    this.#backend.on("ready", () => this.#lifeline.mend())
    owner.on("error", (error) => this.#isShared || this.#drop(error))
    owner.on("ioredis:close", () => {
      const error = new Error("The connection to Redis closed")
      return this.#isShared ? this.#lifeline.cut(error) : this.#drop(error)
    })
    this.#bounded(owner.waitUntilReady()).catch((error: unknown) => this.#drop(error))
  }

  /** Resolves once Redis has the jobs, whose data is JSON text. */
  async add(topic: string, jobs: Jobs): Promise<void> {
    await this.#lifeline.hold(() => {
      this.#unanswered.add(topic)
      return this.#queueOf(topic).addBulk(jobs)
    })
    this.#unanswered.delete(topic)
  }

  /** Ends a connection of the Layer's own, which frees what it holds. */
  abandon(): void {
    if (!this.#isShared) this.#drop(new Error("Redis did not answer"))
  }

  /** Resolves once the client holds no earlier add. Redis answers in order, but in a cluster each topic has its node. */
  async probe(): Promise<void> {
    await this.#lifeline.hold(() => this.#backend.waitUntilReady())
    for (const topic of this.#unanswered) {
      // After `commandTimeout` the client keeps a command. Any other error is an answer, or means an emptied queue.
      const answered = (): Promise<unknown> =>
        this.#queueOf(topic)
          .isPaused()
          .catch((error: unknown) => (textOf(error).includes("timed out") ? Promise.reject(error) : undefined))
      await this.#bounded(this.#lifeline.hold(answered)).catch((error: unknown) => {
        this.abandon()
        throw error
      })
      this.#unanswered.delete(topic)
    }
  }

  close(): Promise<unknown> {
    this.#lifeline.cut(new Error("the Layer is closed"))
    return bestEffort(this.#backend.close(true))
  }

  // Asking a client of the caller's again would only add to its queue and its listeners.
  #bounded<A>(answer: Promise<A>): Promise<A> {
    return this.#isShared ? answer : within(patience, answer)
  }

  #drop(error: unknown): void {
    this.#lost()
    this.#lifeline.cut(error)
    void this.close()
  }

  // A sibling backend adds no listener and owns nothing, so its Queue needs no closing.
  #queueOf(topic: string): Queue {
    const cached = this.#cache.get(topic)
    if (cached !== undefined) return cached
    if (this.#cache.size >= maxCachedQueues) this.#cache.clear()
    const queue = new TextQueue(topic, this.#options, () => this.#backend.forQueue(topic) as RedisQueueBackend)
    this.#cache.set(topic, queue)
    return queue
  }
}
