import { Effect } from "effect"
import { downstreamKey } from "effect-idempotency"
import * as QueueTier from "effect-idempotency/queue"
import { randomUUID } from "node:crypto"
import { Mailer, type Order, Payments } from "./services.js"

const checkOut = (idempotencyKey: Effect.Effect<string>) => (order: Order) =>
  Effect.gen(function* () {
    const payments = yield* Payments
    const mailer = yield* Mailer
    yield* payments.charge(order, yield* idempotencyKey)
    yield* mailer.sendReceipt(order)
  })

/**
 * It is guarded, it gives the provider an idempotency key, and it survives duplicates. But each run makes a new key:
 * when a run is cut short after the charge, the next one charges again.
 */
export const buggy = QueueTier.withIdempotency(checkOut(Effect.sync(randomUUID)), { subscriber: "checkout" })

/** `downstreamKey` is the same in every run of one message. */
export const fixed = QueueTier.withIdempotency(checkOut(downstreamKey), { subscriber: "checkout" })
