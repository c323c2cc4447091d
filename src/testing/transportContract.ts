import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Logger from "effect/Logger"
import * as Schedule from "effect/Schedule"
import * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import type { YieldWrap } from "effect/Utils"
import { inspect, isDeepStrictEqual } from "node:util"
import * as Consumer from "../brokers/Consumer.js"
import type { AnyDelivery } from "../brokers/consumer/Transport.js"
import { type DurationInput, toMillis } from "../core/options.js"
import * as MemoryStorage from "../layers/Memory.js"
import type { Storage } from "../Storage.js"
import type { ContractTest } from "./contract/index.js"

/** A new, empty queue: its transport, and what a producer or an operator does there with the queue's own client. */
export interface TestQueue {
  /** The transport under test. It is opened several times, one after another. */
  readonly transport: Consumer.Transport<unknown, never, string | undefined>
  /** Sends a message with this JSON text as its body. */
  readonly send: (body: string) => Effect.Effect<unknown, unknown>
  /** How many messages are neither acked nor dead-lettered. It is asked only while no consumer is open. */
  readonly pending: Effect.Effect<number, unknown>
  /** Every dead letter so far. */
  readonly deadLetters: Effect.Effect<ReadonlyArray<{ readonly body: string; readonly reason: string }>, unknown>
  /** The visibility timeout or the like. Give it to check that a slow message is kept alive. */
  readonly redeliveryTimeout?: DurationInput | undefined
}

type Step<A = unknown> = Effect.Effect<A, unknown, Storage | Scope.Scope>
type Changes = Partial<Pick<Consumer.Transport, "maxHold"> & Pick<AnyDelivery, "handBack" | "putBack">>
type Rule = (probe: ReturnType<typeof makeProbe>) => Generator<YieldWrap<Step>, void, never>

const makeProbe = (queue: TestQueue, timeout: number) => {
  /** Polls until `read` gives `expected`. */
  const expect = (what: string, read: Step, expected: unknown): Step => {
    const complain = (actual: unknown) =>
      new Error(`Expected ${what} to be ${inspect(expected)}, not ${inspect(actual)}`)
    const check = Effect.filterOrFail(read, (actual) => isDeepStrictEqual(actual, expected), complain)
    return Effect.retry(check, Schedule.upTo(Schedule.spaced("50 millis"), timeout))
  }

  /** Opens a consumer over the transport, with `changes` to it and to its deliveries. */
  const consume = Effect.fnUntraced(function* (handler: Step<void>, options: object = {}, changes: Changes = {}) {
    const [runs, ids]: [Array<unknown>, Array<unknown>] = [[], []]
    const open: TestQueue["transport"]["open"] = (intake) => {
      const deliver = (each: AnyDelivery) => (ids.push(each.id), intake.deliver({ ...each, ...changes }))
      return queue.transport.open({ ...intake, deliver })
    }
    const transport = { ...queue.transport, ...changes, open }
    const settings = { subscriber: "s", payload: Schema.Unknown, attempts: 1, grace: Duration.millis(50), ...options }
    const layer = Consumer.layer(transport, ({ payload }) => (runs.push(payload), handler), settings)
    const scope = yield* Effect.acquireRelease(Scope.make(), Scope.close)
    yield* Layer.buildWithScope(layer, scope)
    const close = Scope.close(scope, Exit.void)
    const sortedRuns = Effect.sync(() => runs.toSorted())
    const ran = (...payloads: Array<unknown>): Step => expect("the runs", sortedRuns, payloads)
    /** Closes after these runs and dead letters, and then expects an empty queue and no more of either. */
    const finish = (payloads: Array<unknown>, deadLetters: Array<object> = []): Step => {
      const done = Effect.zipRight(ran(...payloads), expect("the dead letters", queue.deadLetters, deadLetters))
      return Effect.all([done, close, expect("the pending count", queue.pending, 0), done])
    }
    return { runs, ids, close, ran, finish }
  })
  return { queue, expect, consume }
}

const rules: Readonly<Record<string, Rule>> = {
  *"delivers each message unchanged under an id of its own, and an ack removes it"({ consume, queue }) {
    for (const body of ['"same"', '"same"', '"注文 é"']) yield* queue.send(body)
    yield* (yield* consume(Effect.void)).finish(["same", "same", "注文 é"])
  },
  *"delivers a message again, under the same id, if its worker never settles it"({ consume, expect, queue }) {
    yield* queue.send("1")
    const dying = yield* consume(Effect.never, {}, { handBack: undefined, putBack: undefined })
    yield* Effect.zipRight(dying.ran(1), dying.close)
    const next = yield* consume(Effect.void)
    yield* next.finish([1])
    yield* expect("the second id", Effect.succeed(next.ids[0]), dying.ids[0])
  },
  *"keeps the count of failures, and then stores a dead letter with its reason"({ consume, queue }) {
    yield* queue.send("1")
    const worker = yield* consume(Effect.fail("no"), { attempts: 3, minBackoff: "10 millis" }, { maxHold: "0 millis" })
    yield* worker.finish([1, 1, 1], [{ body: "1", reason: "Attempt 3 of 3 failed: Error: no" }])
  },
  *"acks a handler that finishes during closing, and leaves the rest to the next worker"({ consume, expect, queue }) {
    for (const body of ["1", "2", "3"]) yield* queue.send(body)
    const release = yield* Effect.makeLatch()
    const first = yield* consume(release.await, { concurrency: 1, grace: "5 minutes" })
    const runCount = Effect.sync(() => first.runs.length)
    const hasRunOnce = expect("the number of runs", runCount, 1)
    yield* Effect.ensuring(hasRunOnce, Effect.forkDaemon(Effect.delay(release.open, "1 second")))
    yield* Effect.zipRight(first.close, hasRunOnce)
    const next = yield* consume(Effect.void)
    yield* next.finish([1, 2, 3].filter((payload) => payload !== first.runs[0]))
    const isBack = first.ids[0] !== undefined && next.ids.includes(first.ids[0])
    yield* expect("the return of the finished message", Effect.succeed(isBack), false)
  },
  *"gives the next worker a message whose handler outlasted grace, without an attempt"({ consume, queue }) {
    yield* queue.send("1")
    const first = yield* consume(Effect.never)
    yield* Effect.zipRight(first.ran(1), first.close)
    yield* (yield* consume(Effect.void)).finish([1])
  },
  *"does not deliver a message again while its handler runs"({ consume, expect, queue }) {
    yield* queue.send("1")
    const slowly = Effect.sleep(1.5 * toMillis("redeliveryTimeout", queue.redeliveryTimeout ?? "1 millis"))
    const worker = yield* consume(slowly, { grace: "1 hour" })
    yield* Effect.all([worker.ran(1), slowly, worker.finish([1])])
    yield* expect("the number of deliveries", Effect.succeed(worker.ids.length), 1)
  }
}

/**
 * The tests that the BullMQ, JetStream and RabbitMQ transports pass, for a transport of your own and any test runner.
 * Each runs in real time on a queue of its own, and waits for up to `timeout` (1 minute) for each thing that it expects.
 *
 * @example
 * for (const { name, run } of transportContract(newQueue)) it(name, run, 300_000)
 */
export const transportContract = (
  newQueue: Effect.Effect<TestQueue, unknown, Scope.Scope>,
  { timeout = "1 minute" }: { readonly timeout?: DurationInput | undefined } = {}
): ReadonlyArray<ContractTest> =>
  Object.entries(rules).map(([name, rule]) => ({
    name,
    run: () =>
      Effect.flatMap(newQueue, (queue) => Effect.gen(() => rule(makeProbe(queue, toMillis("timeout", timeout))))).pipe(
        Effect.scoped,
        Effect.provide([MemoryStorage.layer(), Logger.remove(Logger.defaultLogger)]),
        Effect.runPromise
      )
  }))
