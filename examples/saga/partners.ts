import { Effect } from "effect"
import { NoCourier, Partners, TimedOut, type Timer } from "./saga.js"

export interface Troubles {
  /** Which calls take effect but lose their reply, counted from 1. */
  readonly lostReplies: ReadonlyArray<number>
  /** How often there is no courier. */
  readonly refusals: number
}

/** Stand-ins for the other systems. They report each thing that they do, and do it once for each idempotency key. */
export const makePartners = (troubles: Troubles, report: (deed: string) => void, timers: Array<Timer>) => {
  const answers = new Map<string, unknown>()
  let calls = 0
  let refusals = 0
  let serial = 0

  const once = <A>(idempotencyKey: string, act: () => A) =>
    Effect.suspend(() => {
      if (!answers.has(idempotencyKey)) answers.set(idempotencyKey, act())
      return troubles.lostReplies.includes(++calls) ? new TimedOut() : Effect.succeed(answers.get(idempotencyKey) as A)
    })

  const issue = (verb: string, thing: string) => (subject: string, idempotencyKey: string) =>
    once(idempotencyKey, () => {
      const id = `${thing}-${++serial}`
      report(`${verb} ${subject}: ${id}`)
      return id
    })

  const undo = (verb: string) => (subject: string, idempotencyKey: string) =>
    once(idempotencyKey, () => report(`${verb} ${subject}`))

  return Partners.of({
    reserve: issue("reserved", "reservation"),
    charge: issue("charged", "payment"),
    ship: (orderId, idempotencyKey) =>
      Effect.suspend((): Effect.Effect<string, NoCourier | TimedOut> =>
        refusals++ < troubles.refusals ? new NoCourier() : issue("shipped", "parcel")(orderId, idempotencyKey)
      ),
    refund: undo("refunded"),
    unreserve: undo("unreserved"),
    setTimer: (timer, idempotencyKey) => once(idempotencyKey, () => void timers.push(timer))
  })
}
