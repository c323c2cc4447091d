import * as Effect from "effect/Effect"
import type { Try } from "./handling.js"
import type { Result, Runner } from "./Runner.js"
import type { AnyDelivery } from "./Transport.js"

// A waiting message wakes this often, to see whether the queue has taken it back.
const longestPause = 30_000
// A message that is put back comes straight back if its queue is short. This pause keeps it from spinning.
const pauseInTheWay = 50
const retryOfCall = 5000
const notAcked = "A finished message could not be acked, and will be skipped when it returns"
const notStored = "A dead letter could not be stored, so it is held"

/**
 * Keeps a message until it is acked, dead-lettered or back in its queue. It waits for its next try in this process for
 * as long as it may, because most brokers count every return as a delivery, and drop a message after too many.
 */
export const processUntilSettled = (
  runner: Runner,
  maxHold: number,
  onWait: (delivery: AnyDelivery) => void
): ((delivery: AnyDelivery, firstTry: Result) => Try<unknown>) =>
  Effect.fnUntraced(function* (delivery, firstTry) {
    const { call } = runner
    let { failures, wait } = delivery.progress ?? { failures: 0, wait: 0 }
    // The verdict that is yet to be carried out.
    let verdict = firstTry
    let whyLater: string | undefined
    // Unset until the message has been tried, or has waited.
    let putBackAt: number | undefined
    const holdLimit = delivery.putBack === undefined ? Infinity : maxHold
    const isPutBack = (): Effect.Effect<boolean> =>
      call("A held message could not be put back", () => delivery.putBack?.({ failures, wait }, whyLater))

    while (delivery.isLost?.() !== true) {
      const decided = verdict
      if (decided?._tag === "Ack") return yield* call(notAcked, () => delivery.ack(decided))
      if (decided?._tag === "Moved") return delivery.onMoved?.(decided.error)
      if (decided?._tag === "Later") {
        putBackAt ??= runner.now() + holdLimit
        wait = decided.delay
        whyLater = decided.reason
        if (decided.failed) failures++
        verdict = undefined
      } else if (decided?._tag === "DeadLetter" && wait <= 0) {
        const isStored = yield* call(notStored, () => delivery.deadLetter(decided.reason))
        // Until the queue has the dead letter and the message cannot come again, its crashes must stay counted.
        if (isStored) return delivery.isLost?.() === true || (yield* runner.crashes.clear(delivery.redelivery))
        wait = retryOfCall
      }

      if (putBackAt !== undefined && runner.now() >= putBackAt) {
        if (yield* isPutBack()) return
        putBackAt = runner.now() + Math.max(holdLimit, retryOfCall)
      }
      if (runner.isClosing()) {
        wait = 0
        if (delivery.putBack !== undefined && putBackAt !== undefined) return yield* isPutBack()
        return yield* call("A message could not be handed back", () => delivery.handBack?.())
      }
      if (wait > 0) {
        putBackAt ??= runner.now() + Math.max(holdLimit, pauseInTheWay)
        onWait(delivery)
        const untilPutBack = Math.max(putBackAt - runner.now(), 1)
        const pause = Math.min(wait, untilPutBack, delivery.isInTheWay?.() === true ? pauseInTheWay : longestPause)
        yield* runner.pause(pause)
        wait -= pause
        if (wait > 0 && delivery.isInTheWay?.() === true && (yield* isPutBack())) return
      } else {
        verdict = yield* runner.run(delivery, failures)
      }
    }
  })
