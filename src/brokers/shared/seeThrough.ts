import type { Verdict } from "./handling.js"
import type { Runner } from "./Runner.js"
import type { Delivery } from "./types.js"

/** How far a message has come. */
export interface Progress {
  readonly failures: number
  /** Milliseconds until its next turn. */
  readonly wait: number
}

/** A message that this process holds unacked. */
export interface Held {
  readonly delivery: Delivery
  readonly ack: () => void
  /** Resolves once the broker has the dead letter, and the message is settled. */
  readonly deadLetter: (reason: string) => Promise<void>
  /** Called before each pause. */
  readonly stepAside: () => void
  /** Hands it back, because the Layer is closing. Without `progress`, it never had a turn. */
  readonly giveBack: (progress: Progress | undefined) => Promise<void>
  /** Swaps it for a fresh copy, on a broker that lets no message be held for long. */
  readonly exchange?: (progress: Progress) => Promise<void>
  /** Whether later messages cannot be delivered until this one is exchanged. */
  readonly isInTheWay?: () => boolean
}

const longestHold = 30_000
// An exchanged message comes straight back if its queue is short. This pause keeps it from spinning.
const shortestHold = 50
const deadLetterRetry = 5000

/**
 * Keeps a message until it is acked or dead-lettered. It waits for its turns in this process, because JetStream and
 * RabbitMQ count every return to the broker as a delivery. Never rejects.
 */
export const seeThrough = async (runner: Runner, held: Held, from: Progress): Promise<void> => {
  let { failures, wait } = from
  let verdict: Verdict | undefined
  let heldSince: number | undefined
  const succeeds = (what: string, step: Promise<void>): Promise<boolean> =>
    step.then(
      () => true,
      (error: unknown) => (runner.warn(what, error), false)
    )
  const isExchanged = async (): Promise<boolean> =>
    held.exchange !== undefined && succeeds("A held message could not be put back", held.exchange({ failures, wait }))

  while (held.delivery.isLost?.() !== true) {
    if (runner.closing.aborted) {
      const progress = heldSince === undefined ? undefined : { failures, wait: 0 }
      return void (await succeeds("A message could not be handed back", held.giveBack(progress)))
    }
    if (heldSince !== undefined && performance.now() - heldSince >= longestHold) {
      if (await isExchanged()) return
      heldSince = performance.now()
    } else if (wait > 0) {
      heldSince ??= performance.now()
      held.stepAside()
      const step = Math.min(wait, held.isInTheWay?.() === true ? shortestHold : longestHold)
      await runner.pause(step)
      wait -= step
      if (wait > 0 && held.isInTheWay?.() === true && (await isExchanged())) return
    } else {
      if (verdict?._tag !== "DeadLetter") verdict = await runner.handle(held.delivery, failures)
      if (held.delivery.isLost?.() === true) return
      if (verdict._tag === "Ack") {
        try {
          return held.ack()
        } catch (error) {
          return runner.warn("A finished message could not be acked, and will be skipped when it returns", error)
        }
      }
      if (verdict._tag === "Later") {
        heldSince ??= performance.now()
        wait = verdict.delay
        if (verdict.failed) failures++
      } else if (verdict._tag === "DeadLetter") {
        const isStored = await succeeds(
          "A dead letter could not be stored, so it is held",
          held.deadLetter(verdict.reason)
        )
        if (isStored) return runner.buried(held.delivery)
        wait = deadLetterRetry
      }
    }
  }
}
