import * as Effect from "effect/Effect"
import { globalValue } from "effect/GlobalValue"
import { digestKey, escapePart, fitKey } from "../../core/key.js"
import { limitsOf } from "../../guard/policy.js"
import type { Service } from "../../Storage.js"
import { type Handling, outage, type Try, type Verdict } from "./handling.js"
import type { AnyDelivery, Redelivery } from "./Transport.js"

const maxCrashes = 15
const tooManyCrashes = `${maxCrashes} workers died or lost it while they handled it`
// After this many, bad luck is unlikely enough to be worth holding up the consumer.
const crashesOfSuspect = 2
const markTtl = 7 * 24 * 3_600_000
// Two deliveries can have one identity, so a mark may belong to a running try, of any consumer in this process.
const inUse = globalValue("effect-idempotency/marksInUse", () => new Set<string>())

/**
 * Counts the workers that died with a message running. A broker's own count cannot: it also grows while the message only
 * waits, or when it is handed back. So each try at a redelivered message claims the first free of its numbered marks in
 * Storage, and releases it afterwards. The marks that stay are the count.
 */
export interface CrashCounter {
  /** Tries a redelivered message. A `"suspect"` must run alone, so that the next death blames no other message. */
  readonly tryMarked: (delivery: AnyDelivery, failures: number, isAlone: boolean) => Try<Verdict | "suspect">
  /** For a message whose dead letter is stored, so that a redrive starts afresh. */
  readonly clear: (redelivery: Redelivery | undefined) => Effect.Effect<void>
}

const didRun = (verdict: Verdict): boolean =>
  verdict._tag === "Ack" ? !verdict.skipped : verdict._tag === "Later" ? verdict.failed : verdict._tag === "DeadLetter"

export const makeCrashCounter = (handling: Handling, storage: Service): CrashCounter => {
  const { deadLetter, from, namespace, tryOnce } = handling
  const limits = { ...limitsOf(storage, {}), claimTtl: markTtl, retention: markTtl, maxRun: Infinity, wait: 0 }
  // A mark that is taken is not a duplicate in flight.
  const metrics = { ...namespace.metrics, inFlight: () => {} }
  const caller = { restore: Effect.interruptible, outer: undefined, metrics, startGrace: () => limits.grace }
  const claim = (key: string): ReturnType<Service["claim"]> =>
    storage.claim({ key, fingerprint: undefined, limits, batch: undefined, transaction: undefined, caller })

  const marksOf = ({ identity }: Redelivery): Array<string> => {
    const stem = `idempotency:lost:${escapePart(namespace.name)}:${digestKey(JSON.stringify([from, identity]))}`
    return Array.from({ length: maxCrashes + 1 }, (_, count) => fitKey(`${stem}:${count}`))
  }

  // A mark that cannot be forgotten expires.
  const forget = (marks: ReadonlyArray<string>): Effect.Effect<void> =>
    Effect.ignore(Effect.forEach(marks, (key) => (inUse.has(key) ? Effect.void : storage.forget(key, { force: true }))))

  // Marks in memory die with the worker, so there the broker's count stands in. That count is as high for the messages
  // that only waited in the dead workers. So this consumer dead-letters one message by it, and lets the others run.
  let hasBlamed = false
  const tryByBrokersCount = (delivery: AnyDelivery, failures: number, lost: number): Try =>
    lost < maxCrashes || hasBlamed
      ? tryOnce(delivery, failures)
      : Effect.tap(tryOnce(delivery, failures, `It was delivered ${lost} times and never settled`), ({ _tag }) =>
          Effect.sync(() => (hasBlamed = _tag === "DeadLetter"))
        )

  const tryMarked = Effect.fnUntraced(function* (delivery: AnyDelivery, failures: number, isAlone: boolean) {
    const lost = storage.backend.isVolatile === true ? (delivery.redelivery!.lost ?? 0) : 0
    if (lost > crashesOfSuspect && !isAlone) return "suspect"
    const marks = marksOf(delivery.redelivery!)
    let crashes = 0
    for (const [count, key] of marks.entries()) {
      const mark = yield* claim(key)
      if (mark._tag === "Held" && ++crashes >= crashesOfSuspect && !isAlone) return "suspect"
      if (mark._tag !== "Lease") continue
      const run =
        count < maxCrashes ? tryByBrokersCount(delivery, failures, lost) : tryOnce(delivery, failures, tooManyCrashes)
      inUse.add(key)
      const exit = yield* Effect.exit(Effect.interruptible(run))
      inUse.delete(key)
      const verdict = yield* Effect.onError(exit, () => mark.release)
      // A run that the broker took the message back from counts like a crash, or it could repeat for ever.
      const counts = didRun(verdict) && delivery.isLost?.() === true && count < maxCrashes
      yield* counts ? Effect.ignore(mark.confirm(() => "", false)) : mark.release
      if (!counts && verdict._tag === "Ack") yield* forget(marks.slice(0, count))
      return verdict
    }
    // Even the last try, which runs no handler, killed its worker, as when decoding is what kills.
    return yield* deadLetter(delivery.id, tooManyCrashes)
  }, Effect.uninterruptible)

  return {
    tryMarked: (delivery, failures, isAlone) =>
      Effect.catchAll(tryMarked(delivery, failures, isAlone), (error) => Effect.succeed(outage(error))),
    clear: (redelivery) => (redelivery === undefined ? Effect.void : forget(marksOf(redelivery)))
  }
}
