import { Context, Effect, Schema } from "effect"
import { downstreamKey, withIdempotency } from "effect-idempotency"

/** A final error: a retry within this round would get the same answer. */
export class NoCourier extends Schema.TaggedError<NoCourier>()("NoCourier", {}) {}

/** A passing error. The call may have worked all the same. */
export class TimedOut extends Schema.TaggedError<TimedOut>()("TimedOut", {}) {}

type Call<A, E = never> = (subject: string, idempotencyKey: string) => Effect.Effect<A, E | TimedOut>

/** The other systems. Each takes an idempotency key, as payment providers do. */
export class Partners extends Context.Tag("Partners")<
  Partners,
  {
    readonly reserve: Call<string>
    readonly charge: Call<string>
    readonly ship: Call<string, NoCourier>
    readonly refund: Call<void>
    readonly unreserve: Call<void>
    readonly setTimer: (timer: Timer, idempotencyKey: string) => Effect.Effect<void, TimedOut>
  }
>() {}

/** Fires at least once. The round travels in the timer, so every firing of one timer makes the same keys. */
export interface Timer {
  readonly orderId: string
  readonly round: number
}

const lastRound = 3

/** Reserve, charge, ship. Run again from the top, it replays the steps that are done and goes on from there. */
export const onTimer = ({ orderId, round }: Timer) =>
  Effect.gen(function* () {
    const partners = yield* Partners
    // Keyed by the order alone, a rerun would replay a charge that has since been refunded, and ship for free.
    const key = `${orderId}/${round}`
    const call = <A, E>(partner: Call<A, E>, subject: string) =>
      Effect.flatMap(downstreamKey, (idempotencyKey) => partner(subject, idempotencyKey))

    const reservation = yield* call(partners.reserve, orderId).pipe(
      withIdempotency({ name: "reserve", key, success: Schema.String })
    )
    const payment = yield* call(partners.charge, orderId).pipe(
      withIdempotency({ name: "charge", key, success: Schema.String })
    )

    // Compensations are steps like any other. Forgetting the old keys instead would let a late timer charge again.
    const compensate = Effect.gen(function* () {
      yield* call(partners.refund, payment).pipe(withIdempotency({ name: "refund", key }))
      yield* call(partners.unreserve, reservation).pipe(withIdempotency({ name: "unreserve", key }))
      if (round === lastRound) return "given up"
      yield* Effect.flatMap(downstreamKey, (once) => partners.setTimer({ orderId, round: round + 1 }, once)).pipe(
        withIdempotency({ name: "rerun", key })
      )
      return "compensated"
    })

    // Storing NoCourier keeps a late timer from shipping a round that was refunded.
    return yield* call(partners.ship, orderId).pipe(
      withIdempotency({ name: "ship", key, success: Schema.String, failure: NoCourier }),
      Effect.map((parcel) => `shipped as ${parcel}`),
      Effect.catchTag("NoCourier", () => compensate)
    )
  })
