import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Tracer from "effect/Tracer"
import { withoutTransaction } from "../../compat/sqlContext.js"
import { backoff } from "../../core/backoff.js"
import type { Restore } from "../../core/Lease.js"
import { toCount, toMillis } from "../../core/options.js"
import { limitsOf } from "../../guard/policy.js"
import { Storage } from "../../Storage.js"
import { BrokerError, textOf } from "../shared/BrokerError.js"
import { bestEffort } from "../shared/patience.js"
import type { Handling, Try } from "./handling.js"
import type { AnyOptions } from "./options.js"
import { processUntilSettled } from "./processUntilSettled.js"
import { makeRunner, type Result } from "./Runner.js"
import type { AnyDelivery, AnyTransport, Connection, Intake } from "./Transport.js"

const receivePauses = { min: 250, max: 5000 }
// A `receive` that finds nothing and does not wait would otherwise spin.
const shortestEmptyReceive = 100
const notKeptAlive = "A message could not be kept alive"

/** The consumer: receives, gives each message a fiber, and drains when its Scope closes. Bad settings throw at once. */
export const consume = (
  transport: AnyTransport,
  handling: Handling,
  options: AnyOptions
): Effect.Effect<void, BrokerError, unknown> => {
  const { concurrency, keyOf } = handling
  const timeout = toMillis("timeout", transport.timeout ?? "10 seconds", { infinite: true })
  const maxHold = toMillis("maxHold", transport.maxHold ?? "30 seconds", { zero: true, infinite: true })
  const { maxWaiting = 1000 } = transport
  if (maxWaiting !== Infinity) toCount("maxWaiting", maxWaiting)

  const start = Effect.fnUntraced(function* (restore: Restore) {
    const storage = yield* Storage
    const runner = makeRunner(handling, storage, yield* Effect.clock, timeout)
    const fibers = yield* FiberSet.make()
    // These fibers are uninterruptible, like this one. They outlive its span and its transaction, so they take neither.
    const fork = yield* Effect.mapInputContext(
      FiberSet.runtime(fibers)<unknown>(),
      (context: Context.Context<unknown>) => Context.omit(Tracer.ParentSpan)(withoutTransaction(context))
    )
    const [unsettled, waiting] = [new Set<AnyDelivery>(), new Set<AnyDelivery>()]
    const room = yield* Effect.makeLatch()
    let received = 0

    const active = (): number => unsettled.size - waiting.size
    const hasRoom = (): boolean => active() <= concurrency && waiting.size < maxWaiting

    const stepAside = (delivery: AnyDelivery): void => {
      if (!waiting.has(delivery)) delivery.onWaiting?.(1)
      waiting.add(delivery)
      if (hasRoom()) room.unsafeOpen()
    }

    const onSettled = (delivery: AnyDelivery): void => {
      unsettled.delete(delivery)
      if (waiting.delete(delivery)) delivery.onWaiting?.(-1)
      if (hasRoom()) room.unsafeOpen()
    }

    const settle = processUntilSettled(runner, maxHold, stepAside)
    const deliver = (delivery: AnyDelivery): void => {
      received++
      unsettled.add(delivery)
      const start = (firstTry: Try<Result>): void =>
        fork(Effect.flatMap(firstTry, (result) => settle(delivery, result))).addObserver(() => onSettled(delivery))
      // A fresh message gets its fiber with its place. Any other may have to wait first, so it gets one at once.
      const isFresh = delivery.redelivery === undefined && !delivery.progress?.wait && !runner.isClosing()
      return isFresh ? runner.lineUp(delivery, start) : start(Effect.succeed(undefined))
    }

    const keepReceiving = Effect.fnUntraced(function* (connection: Connection) {
      for (let failures = 0; ;) {
        while (!hasRoom()) {
          room.unsafeClose()
          yield* room.await
        }
        const [before, startedAt] = [received, runner.now()]
        const exit = yield* Effect.exit(Effect.suspend(() => connection.receive(2 * concurrency - active())))
        if (exit._tag === "Failure") {
          yield* runner.warn("Messages could not be received", Cause.squash(exit.cause))
          yield* Effect.sleep(backoff(receivePauses, failures++))
        } else {
          failures = 0
          if (received === before) yield* Effect.sleep(startedAt + shortestEmptyReceive - runner.now())
        }
      }
    })

    const keepAllAlive = Effect.sync(() => {
      for (const delivery of unsettled) fork(runner.call(notKeptAlive, () => delivery.keepAlive?.()))
    })

    const { grace } = limitsOf(storage, options)
    const drain = Effect.zipRight(runner.drain(grace), bestEffort(FiberSet.awaitEmpty(fibers)))
    const intake: Intake<unknown, string | undefined> = {
      deliver,
      concurrency,
      keyOf,
      needsBrokersCount: storage.backend.isVolatile === true,
      warn: (what, error) => void fork(runner.warn(what, error)),
      clearCrashes: (redelivery) => void fork(runner.crashes.clear(redelivery))
    }
    const connection = yield* Effect.onError(restore(transport.open(intake)), () => drain)
    const interval = toMillis("keepAliveInterval", connection.keepAliveInterval ?? "5 seconds")
    yield* Effect.forkScoped(Effect.interruptible(Effect.forever(Effect.delay(keepAllAlive, interval))))
    const receiving = yield* Effect.forkScoped(Effect.interruptible(keepReceiving(connection)))

    const stop = runner.call("The queue could not be told to stop", () => connection.stop?.())
    yield* Effect.addFinalizer(() => (fork(Effect.zipRight(Fiber.interrupt(receiving), stop)), drain))
  })
  return Effect.mapError(
    Effect.uninterruptibleMask(start),
    (error) => new BrokerError({ message: `Cannot consume from ${transport.name}: ${textOf(error)}` })
  )
}
