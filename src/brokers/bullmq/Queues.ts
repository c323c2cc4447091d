import { isRedisInstance, Queue, type QueueOptions } from "bullmq"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberId from "effect/FiberId"
import type * as Scope from "effect/Scope"
import { siblingQueue } from "../../compat/bullmq.js"
import { textOf } from "../shared/BrokerError.js"
import { bestEffort, inTime } from "../shared/patience.js"

/** Every topic's Queue, over one connection. */
export interface Queues {
  /** Succeeds once Redis has the jobs, whose data is JSON text. */
  readonly add: (topic: string, jobs: Parameters<Queue["addBulk"]>[0]) => Effect.Effect<unknown, unknown>
  /** Succeeds once the client holds no earlier add. */
  readonly probe: Effect.Effect<void, unknown>
  /** Ends a connection of the Layer's own, which frees what it holds. */
  readonly abandon: Effect.Effect<void>
}

const maxCachedQueues = 1000

/** Calls `lost` once it is of no more use. A client of the caller's reconnects by itself, so that is kept. */
export const openQueues: (options: QueueOptions, lost: () => void) => Effect.Effect<Queues, unknown, Scope.Scope> =
  Effect.fnUntraced(function* (options, lost) {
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

    const add: Queues["add"] = (topic, jobs) =>
      Effect.map(
        ask(() => (unanswered.add(topic), queueOf(topic).addBulk(jobs))),
        () => unanswered.delete(topic)
      )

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
    return { add, probe, abandon }
  })
