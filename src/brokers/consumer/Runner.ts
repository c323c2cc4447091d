import * as Cause from "effect/Cause"
import type * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import { globalValue } from "effect/GlobalValue"
import { pollPause } from "../../core/backoff.js"
import type { Service } from "../../Storage.js"
import { textOf } from "../shared/BrokerError.js"
import { inTime } from "../shared/patience.js"
import { type CrashCounter, makeCrashCounter } from "./CrashCounter.js"
import type { Handling, Try, Verdict } from "./handling.js"
import { makePlaces } from "./Places.js"
import type { AnyDelivery, QueueCall } from "./Transport.js"

/** A verdict to act on, or `undefined` if the Layer began to close before the message had a place. */
export type Result = Exclude<Verdict, { _tag: "Outage" }> | undefined

/** What the messages of one consumer share: the places for their handlers, and the moment of closing. */
export interface Runner {
  /** Waits for a place, and tries a message once. */
  readonly run: (delivery: AnyDelivery, failures: number) => Try<Result>
  /** The same for a first delivery. `start` gets the try once it has a place, so that no fiber has to wait in line. */
  readonly lineUp: (delivery: AnyDelivery, start: (firstTry: Try<Result>) => void) => void
  readonly crashes: CrashCounter
  /** Milliseconds on the Clock, which never jump when the wall clock is set. */
  readonly now: () => number
  /** Waits, but no longer than until the Layer starts to close. */
  readonly pause: (millis: number) => Effect.Effect<unknown>
  /** Logs trouble that may repeat many times a second, at most once in ten seconds. */
  readonly warn: (what: string, error: unknown) => Effect.Effect<void>
  /** Makes a call to the queue, and says whether it succeeded. If not, it logs `warning`. */
  readonly call: (warning: string, start: () => QueueCall | undefined) => Effect.Effect<boolean>
  readonly isClosing: () => boolean
  /** Starts no more handlers, and waits for those that run. After `grace` it interrupts them. */
  readonly drain: (grace: number) => Effect.Effect<void>
}

const warningInterval = 10_000
const outagePauses = { min: 500, max: 5000 }
const waitsToRunAlone = { _tag: "Later", delay: 500, failed: false, reason: "It waits to run alone" } as const

// One for all consumers, even those of another installed copy, since a death takes the whole process.
const suspects = globalValue("effect-idempotency/suspects", () => ({ isOneRunning: false }))

/** Its Effects are for uninterruptible fibers. Only a try itself can be interrupted, and it then gives a verdict. */
export const makeRunner = (handling: Handling, storage: Service, clock: Clock.Clock, timeout: number): Runner => {
  const { concurrency, tryOnce } = handling
  const places = makePlaces(concurrency)
  const closing = Effect.unsafeMakeLatch()
  const crashes = makeCrashCounter(handling, storage)
  const trying = new Set<Fiber.Fiber<unknown>>()
  const lastWarnings = new Map<string, number>()
  let outageSince: number | undefined
  let nextSuspectAt = -Infinity
  let isClosing = false

  const now = (): number => Number(clock.unsafeCurrentTimeNanos() / 1_000_000n)
  const pause: Runner["pause"] = (millis) => Effect.timeoutOption(Effect.interruptible(closing.await), millis)
  const warn: Runner["warn"] = (what, error) =>
    Effect.suspend(() => {
      if (now() - (lastWarnings.get(what) ?? -Infinity) < warningInterval) return Effect.void
      lastWarnings.set(what, now())
      return handling.annotate(Effect.logWarning(`${what}: ${textOf(error)}`))
    })

  const call: Runner["call"] = (warning, start) =>
    Effect.matchCauseEffect(
      Effect.suspend(() => {
        const answer = start() ?? Effect.void
        // A timeout costs more than the rest of an ack, and a call that has already ended needs none.
        return Exit.isExit(answer) ? answer : inTime(answer, timeout)
      }),
      {
        onSuccess: () => Effect.succeed(true),
        onFailure: (cause) => Effect.as(warn(warning, Cause.squash(cause)), false)
      }
    )

  const takePlaces = (count: number): Effect.Effect<void> =>
    Effect.async((resume) => places.take(count, () => resume(Effect.void)))

  // The message keeps its place meanwhile. The next would fare no better, and the consumer would race through its backlog.
  const sitOutOutage = (reason: string): Try<Result> => {
    const delay = Math.ceil(pollPause(outagePauses, now() - (outageSince ??= now())))
    const paused = Effect.zipRight(warn("Storage is unavailable, so messages are held", reason), pause(delay))
    return Effect.as(paused, { _tag: "Later", delay, failed: false, reason })
  }

  const onBrokenTry = (cause: Cause.Cause<unknown>): Try<Result> => {
    const later = { _tag: "Later", delay: isClosing ? 0 : 1000, failed: false, reason: "interrupted" } as const
    return Effect.as(isClosing ? Effect.void : warn("A message could not be handled", Cause.squash(cause)), later)
  }

  /** For a message that has `count` places, which this frees. */
  const tryInPlace = <A extends "suspect" = never>(count: number, tryIt: Try<Verdict | A>): Try<Result | A> =>
    Effect.withFiberRuntime((fiber) => {
      const leave = (result: Result | A): Try<Result | A> => {
        trying.delete(fiber)
        places.release(count)
        return Effect.succeed(result)
      }
      if (isClosing) return leave(undefined)
      trying.add(fiber)
      return Effect.matchCauseEffect(Effect.interruptible(tryIt), {
        onFailure: (cause) => Effect.flatMap(onBrokenTry(cause), leave),
        onSuccess: (verdict) => {
          if (typeof verdict === "object" && verdict._tag === "Outage")
            return Effect.flatMap(sitOutOutage(verdict.reason), leave)
          outageSince = undefined
          return leave(verdict as Result | A)
        }
      })
    })

  const run: Runner["run"] = Effect.fnUntraced(function* (delivery, failures) {
    const waitFor = (count: number): Effect.Effect<void> =>
      Effect.zipRight(delivery.redelivery?.beforeTry ?? Effect.void, takePlaces(count))
    yield* waitFor(1)
    if (delivery.redelivery === undefined) return yield* tryInPlace<never>(1, tryOnce(delivery, failures))
    const verdict = yield* tryInPlace<"suspect">(1, crashes.tryMarked(delivery, failures, false))
    if (verdict !== "suspect") return verdict
    if (suspects.isOneRunning || now() < nextSuspectAt) return waitsToRunAlone
    suspects.isOneRunning = true
    yield* waitFor(concurrency)
    const alone = yield* tryInPlace<never>(concurrency, crashes.tryMarked(delivery, failures, true) as Try)
    suspects.isOneRunning = false
    // The next suspect may kill the worker, so this one's ack or dead letter gets time to leave.
    nextSuspectAt = now() + waitsToRunAlone.delay
    return alone
  })

  const lineUp: Runner["lineUp"] = (delivery, start) =>
    places.take(1, () => start(tryInPlace<never>(1, tryOnce(delivery, delivery.progress?.failures ?? 0))))

  const drain: Runner["drain"] = Effect.fnUntraced(function* (grace) {
    isClosing = true
    yield* closing.open
    // Only tries: an interruption would also end an ack that is under way.
    const interruptTries = Effect.suspend(() => Fiber.interruptAll([...trying]))
    const overdue = yield* Effect.forkDaemon(Effect.interruptible(Effect.delay(interruptTries, grace)))
    yield* takePlaces(concurrency)
    places.release(concurrency)
    yield* Fiber.interrupt(overdue)
  })
  return { run, lineUp, crashes, now, pause, warn, call, isClosing: () => isClosing, drain }
}
