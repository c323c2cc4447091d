import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import { backoff } from "../../core/backoff.js"
import { Publisher } from "../Publisher.js"
import type { Batch, Results, Store } from "../Store.js"
import type { RelaySettings } from "./options.js"
import { publishBatch } from "./publish.js"
import { reportBacklog, reportResults, reportStranded, warn } from "./report.js"

// Room in flight is counted in sixteenths of a full batch, so a few small batches that hang do not use it up.
const fullBatch = 16
const roomInFlight = 4 * fullBatch
const errorPause = 1000
const settleRetries = Schedule.intersect(Schedule.exponential("50 millis"), Schedule.recurs(6))
const shortestSleep = 10
// Only a relay this idle asks other processes to wake it, so a busy outbox does not pay for that.
const longSleep = 40

/** Repeats a step in the background while `going`, whatever goes wrong in it. */
const keepDoing = (what: string, step: Effect.Effect<unknown, unknown>, going = () => true) =>
  step.pipe(
    Effect.catchAllCause((cause) =>
      Effect.zipRight(warn(`could not ${what}, and will try again`, cause), Effect.sleep(errorPause))
    ),
    Effect.repeat({ while: going }),
    Effect.interruptible,
    Effect.forkScoped
  )

/** Runs an Effect to its end on a fiber that shutdown does not reach, and where timeouts still work. */
const detached = (effect: Effect.Effect<unknown>): Effect.Effect<unknown> =>
  Effect.flatMap(Effect.forkDaemon(Effect.interruptible(effect)), Fiber.await)

/**
 * How a relay waits for work. Each `sleep` lasts up to twice as long as the last, and `pollInterval` at most. After
 * `busy` the next one is short again, and `wake` also ends this sleep or the next.
 */
const makeSleeper = (store: Store, pollInterval: number) =>
  Effect.gen(function* () {
    const woken = yield* Effect.makeLatch()
    let idleSleeps = 0
    let currentSleep = 0
    const busy = (): void => void (idleSleeps = 0)
    const wake = (): void => {
      busy()
      woken.unsafeOpen()
    }
    // A short sleep is left alone, or a busy outbox would be searched once for every enqueue.
    const askForWakeUp = yield* store.watch(() => (currentSleep > shortestSleep ? wake() : busy()))
    const sleep = Effect.gen(function* () {
      currentSleep = backoff({ min: shortestSleep, max: pollInterval }, idleSleeps++)
      if (currentSleep >= longSleep) yield* askForWakeUp
      yield* Effect.timeoutOption(woken.await, currentSleep)
      currentSleep = 0
      yield* woken.close
    })
    return { sleep, busy, wake }
  })

/** Claims batches from a store, publishes them and settles them, until the Scope closes. */
export const startRelay = (
  store: Store,
  settings: RelaySettings
): Effect.Effect<void, never, Publisher | Scope.Scope> =>
  Effect.gen(function* () {
    const publisher = yield* Publisher
    const sleeper = yield* makeSleeper(store, settings.pollInterval)
    const room = yield* Effect.makeSemaphore(roomInFlight)
    const tokens = new Set<string>()
    let outagePause = 0
    let isOpen = true

    const settle = (batch: Batch, results: Results): Effect.Effect<void> =>
      Effect.suspend(() => batch.settle(results)).pipe(
        Effect.retry({ schedule: settleRetries, while: () => isOpen }),
        Effect.map((hasMore) => hasMore && sleeper.wake()),
        Effect.catchAllCause((cause) => warn("could not settle a batch, which will be sent again", cause)),
        Effect.zipRight(reportResults(results))
      )

    const deliver = (batch: Batch): Effect.Effect<void> => {
      const results: Results = { confirmed: [], failed: [] }
      return batch.read.pipe(
        Effect.flatMap((rows) => publishBatch(publisher, settings, rows, results)),
        Effect.catchAllCause((cause) => warn("could not read a batch, and will try again", cause)),
        Effect.map(() => {
          // A millisecond for each message keeps an outage from churning through the backlog.
          const unavailable = results.failed.filter(({ error }) => error._tag === "Unavailable")
          outagePause = results.confirmed.length > 0 ? 0 : Math.min(errorPause, outagePause + unavailable.length)
        }),
        Effect.ensuring(detached(settle(batch, results)))
      )
    }

    const renew = Effect.suspend(() => store.renew([...tokens]))
    yield* keepDoing("renew its claims", Effect.zipRight(renew, Effect.sleep(settings.claimTtl / 3)))
    yield* keepDoing("measure its backlog", reportBacklog(store))
    yield* keepDoing("look for sources without a relay", reportStranded(store))
    const deliveries = yield* FiberSet.make()

    const step = Effect.gen(function* () {
      // Only this loop takes room, so what is free now is still free after the claim.
      yield* room.withPermits(fullBatch)(Effect.void)
      if (outagePause > 0) yield* Effect.sleep(outagePause)
      outagePause = 0
      if (!isOpen) return
      const { batch, hasMore } = yield* store.claim
      if (batch !== undefined) {
        const weight = yield* room.take(Math.ceil(batch.fullness * fullBatch))
        tokens.add(batch.token)
        const done = Effect.suspend(() => (tokens.delete(batch.token), room.release(weight)))
        yield* FiberSet.run(deliveries, Effect.ensuring(deliver(batch), done))
        sleeper.busy()
      }
      if (!hasMore) yield* sleeper.sleep
    })
    const claiming = yield* keepDoing("look for messages", step, () => isOpen)

    yield* Effect.addFinalizer(() => {
      isOpen = false
      sleeper.wake()
      const drained = Effect.zipRight(Fiber.await(claiming), FiberSet.awaitEmpty(deliveries))
      return detached(Effect.timeoutOption(drained, settings.grace))
    })
  })
