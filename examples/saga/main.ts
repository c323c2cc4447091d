// A three-step saga on memory storage: npx tsx examples/saga/main.ts
import { Console, Effect } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import { makePartners } from "./partners.js"
import { onTimer, Partners, type Timer } from "./saga.js"

const first: Timer = { orderId: "order-1", round: 1 }
const timers = [first]
// The first charge works but times out, and the first round finds no courier.
const partners = makePartners({ lostReplies: [2], refusals: 1 }, (deed) => console.log(`  ${deed}`), timers)

/** A timer fires until its handler succeeds. */
const fire = (timer: Timer) =>
  Console.log(`Timer of round ${timer.round}`).pipe(
    Effect.zipRight(onTimer(timer)),
    Effect.tapBoth({
      onSuccess: (result) => Console.log(`  => ${result}`),
      onFailure: (error) => Console.log(`  => ${error._tag}`)
    }),
    Effect.retry({ times: 5 })
  )

await Effect.gen(function* () {
  for (const timer of timers) yield* fire(timer)
  yield* Console.log("Both timers fire once more, and nothing is done:")
  for (const timer of timers) yield* fire(timer)
}).pipe(Effect.provideService(Partners, partners), Effect.provide(MemoryStorage.layer()), Effect.runPromise)
