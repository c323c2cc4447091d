import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { InFlight } from "../core/Errors.js"
import type { Call } from "../guard/Call.js"
import { begin, type Wanted } from "../engine/TransactionLease.js"

/** A message of a batch that is in flight elsewhere until it has an Exit. */
export interface Straggler extends Wanted {
  exit: Exit.Exit<unknown, unknown> | undefined
}

// Asking about a key that a large batch holds takes a millisecond, so a poll asks about only some.
const keysPerPoll = 64
// As the guard answers for a key in an open transaction, whose age it cannot see.
const retryAfter = Duration.seconds(1)

const anyChanged = (call: Call, sample: ReadonlyArray<Wanted>): Effect.Effect<boolean> =>
  Effect.matchEffect(begin(call.transactions!, call, sample, false), {
    onFailure: () => Effect.succeed(true),
    onSuccess: (hold) =>
      Effect.as(
        hold.release(),
        hold.inTheWay.some((found) => found?._tag !== "Held")
      )
  })

/**
 * Gives all the stragglers one `wait`, holding no connection between polls. `retry` handles those that are no longer
 * in flight, in their order, and the rest end as `InFlight`.
 */
export const awaitStragglers = <S extends Straggler, R>(
  call: Call,
  stragglers: ReadonlyArray<S>,
  retry: (left: ReadonlyArray<S>) => Effect.Effect<void, never, R>
): Effect.Effect<void, never, R> =>
  Effect.gen(function* () {
    const { background, waiters } = call.holds
    const since = background.now()
    const until = since + call.limits.wait
    call.metrics.inFlight(stragglers.length)
    let left = stragglers
    for (let from = 0; left.length > 0 && background.now() < until; from += keysPerPoll) {
      const distinct = [...new Map(left.map((item) => [item.key, item])).values()]
      if (from >= distinct.length) from = 0
      const sample = distinct.slice(from, from + keysPerPoll)
      yield* call.restore(waiters.pause(sample[0]!.key, since, until))
      if (distinct.length > keysPerPoll && !(yield* anyChanged(call, sample))) continue
      yield* call.restore(retry(left) as Effect.Effect<void>)
      left = left.filter((item) => item.exit === undefined)
    }
    for (const item of left) item.exit = Exit.fail(new InFlight({ key: item.key, retryAfter }))
  })
