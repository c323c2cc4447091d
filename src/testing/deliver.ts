import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as FastCheck from "effect/FastCheck"
import * as FiberRef from "effect/FiberRef"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import { Storage } from "../Storage.js"
import { currentAttempt, Broker } from "./cluster/Broker.js"
import { type Event, Log, only } from "./cluster/Log.js"
import { timelineOf } from "./cluster/timeline.js"
import { type Schedule, schedules } from "./schedules.js"

/** A consumer, and what it is sent. */
export interface Consumer<M, R> {
  /** At least one. To model a producer that sends twice, list a message twice. */
  readonly messages: ReadonlyArray<M>
  /** The whole consumer, guard included. Success acks. A failure is retried, unless a guard error's `next` says otherwise. */
  readonly handler: (message: M) => Effect.Effect<unknown, unknown, R | Storage>
}

/** What came of delivering some messages. */
export interface Report<M> {
  /** The recorded effects that took place, in order. A repeat under the same key does not. */
  readonly effects: ReadonlyArray<string>
  /** Each delivery whose handler ended, in that order. */
  readonly deliveries: ReadonlyArray<{ readonly message: M; readonly exit: Exit.Exit<unknown, unknown> }>
  /** The messages that were dead-lettered, or still failed after 14 redeliveries. */
  readonly unacked: ReadonlyArray<M>
  /** What happened, one line for each event. */
  readonly timeline: string
}

/**
 * Stands for a call to the outside world, in a fake service or in the handler itself. The name says which effect it is,
 * such as `charge o-1`, and should be the same in every run. With a `key`, it acts as a provider that takes idempotency
 * keys: a repeat under that key does nothing. It takes a millisecond, and a worker can crash on either side of it.
 *
 * @example
 * Effect.flatMap(downstreamKey, (key) => recordEffect(`charge ${order.id}`, { key }))
 */
export const recordEffect = (name: string, options: { readonly key?: string | undefined } = {}): Effect.Effect<void> =>
  Effect.gen(function* () {
    const attempt = yield* FiberRef.get(currentAttempt)
    if (attempt === undefined) {
      return yield* Effect.dieMessage("recordEffect works only inside a handler that checkHandler or deliver runs")
    }
    yield* attempt.worker.step
    attempt.worker.note({ _tag: "Effect", attempt: attempt.id, name, key: options.key })
    yield* Effect.sleep(1)
    yield* attempt.worker.step
  })

/**
 * An at-least-once transport: delivers messages to several simulated workers, under a schedule or the one that a seed
 * gives, until each is acked. The workers share the Storage in context. It follows Effect's Clock: under `TestClock`,
 * fork it and adjust the clock by a day. It judges nothing; `checkHandler` does.
 *
 * @example
 * const fiber = yield* Effect.fork(deliver({ messages, handler, schedule: 42 }))
 * yield* TestClock.adjust("1 day")
 * const { effects, timeline } = yield* Fiber.join(fiber)
 */
export const deliver = <M, R = never>(
  options: Consumer<M, R> & {
    /** A schedule, or the seed of one. */
    readonly schedule: Schedule | number
  }
): Effect.Effect<Report<M>, never, Exclude<R, Scope.Scope> | Storage> =>
  Effect.gen(function* () {
    const { messages, schedule } = options
    const chosen =
      typeof schedule === "number"
        ? FastCheck.sample(schedules(messages.length), { seed: schedule, numRuns: 1, unbiased: true })[0]!
        : schedule
    const clock = yield* Effect.clock
    const log = new Log(() => clock.unsafeCurrentTimeMillis())
    yield* play(options, chosen, log)
    const finished = only(log.events, "Finished")
    return {
      effects: effectsIn(log.events).map(({ name }) => name),
      deliveries: finished.map(({ exit, message }) => ({ message: messages[message]!, exit })),
      unacked: messages.filter(
        (_, index) => !finished.some(({ message, next }) => message === index && next === "ack")
      ),
      timeline: timelineOf(log.events, namer(messages))
    }
  }).pipe(Effect.scoped)

/** Runs a schedule. Crashed workers stay as they died until the Scope closes, so that state can be judged first. */
export const play = <M, R>(
  { handler, messages }: Consumer<M, R>,
  schedule: Schedule,
  log: Log
): Effect.Effect<void, never, R | Storage | Scope.Scope> =>
  Effect.gen(function* () {
    const stray = schedule.deliveries.find(({ message }) => !Object.hasOwn(messages, message))
    if (stray !== undefined) {
      throw new RangeError(`The schedule delivers message ${stray.message}, but there are ${messages.length}, from 0`)
    }
    const broker = yield* Broker.make<R>(yield* Storage, log, schedule, ({ message }) => handler(messages[message]!))
    yield* broker.deliver(messages.length, schedule.deliveries)
    log.seal()
    yield* broker.shutDown()
  })

/** The effects that a provider would have carried out. */
export const effectsIn = (events: ReadonlyArray<Event>): Array<Event<"Effect">> => {
  const seen = new Set<string>()
  return only(events, "Effect").filter(
    ({ key, name }) => key === undefined || seen.size < seen.add(JSON.stringify([name, key])).size
  )
}

/** Names a message by its id, if it has one. */
export const namer =
  (messages: ReadonlyArray<unknown>) =>
  (index: number): string => {
    const message = messages[index]
    const id = Predicate.hasProperty(message, "id") ? message.id : message
    return `message ${index}${typeof id === "string" ? ` (${JSON.stringify(id)})` : ""}`
  }
