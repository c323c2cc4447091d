import type { ConsumeMessage } from "amqplib"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as ScopedRef from "effect/ScopedRef"
import type { Transport } from "../consumer/Transport.js"
import { inTime } from "../shared/patience.js"
import { openConfirmChannel } from "./ConfirmChannel.js"
import type { Dial } from "./connection.js"
import { type DeadLetters, makeCopier } from "./copies.js"
import { subscribe } from "./subscribe.js"

/** Keeps one Subscription open. Handlers outlive a lost one: their messages come again, and are skipped. */
export const makeTransport = (
  dial: Dial,
  queue: string,
  deadLetters: DeadLetters | undefined
): Transport<ConsumeMessage, never, string | undefined> => ({
  name: queue,
  // A copy that was given up could still arrive, beside its original. A publish ends when its connection does.
  timeout: Duration.infinity,
  // A Subscription has its own limit.
  maxWaiting: Infinity,
  open: Effect.fnUntraced(function* (intake) {
    const copier = makeCopier(yield* openConfirmChannel(dial), queue, deadLetters)
    const onError = (error: unknown): void => intake.warn("RabbitMQ reported an error", error)
    const connect = Effect.gen(function* () {
      const { model } = yield* dial(onError)
      const channel = yield* inTime(Effect.tryPromise(() => model.createChannel()))
      return yield* subscribe(channel.on("error", onError), queue, copier, intake)
    })
    const current = yield* ScopedRef.fromAcquire(connect)
    return {
      receive: () =>
        Effect.flatMap(current, ({ ended, isLost }) =>
          isLost() ? ScopedRef.set(current, connect) : Effect.zipRight(ended, Effect.sleep("250 millis"))
        ),
      stop: () => Effect.map(current, ({ stop }) => stop())
    }
  })
})
