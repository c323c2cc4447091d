import * as Effect from "effect/Effect"
import { digestKey, escapePart, fitKey } from "../../core/key.js"
import { forget, type Service, Storage } from "../../Storage.js"
import type { ClaimRequest, Lease, Restore } from "../../core/Lease.js"
import { limitsOf } from "../../guard/policy.js"
import type { Handling, Turn } from "./handling.js"
import type { Delivery, Redelivery } from "./types.js"

/** A message that was lost this often while a worker handled it is dead-lettered: it may be what kills them. */
const maxLostDeliveries = 15
// By then, bad luck is unlikely enough to pay for holding up the consumer.
const deathsOfSuspect = 2
const markTtl = 7 * 24 * 3_600_000

/** Workers have died with this message running. It must run alone, so that the next death blames no bystander. */
export interface Suspect {
  readonly _tag: "Suspect"
}

type Step<A> = Effect.Effect<A, never, unknown>

const heldMarks = new Set<string>()

const suspect: Suspect = { _tag: "Suspect" }

const didRun = (turn: Turn): boolean =>
  turn._tag === "Ack" ? !turn.skipped : turn._tag === "Later" ? turn.failed : turn._tag === "DeadLetter"

/**
 * Counts the workers that died with a message running. A broker's own count cannot: it also grows while the message only
 * waits, or when it is handed back. So each turn at a redelivered message claims the first free of its numbered marks in
 * Storage, and releases it afterwards. The marks that stay are the count.
 */
export class Losses {
  /** Storage is in this process, so marks die with the worker and the broker's count has to stand in. */
  readonly isVolatile: boolean
  readonly #handling: Handling
  readonly #storage: Service
  #hasBlamed = false

  constructor(handling: Handling, storage: Service) {
    this.#handling = handling
    this.#storage = storage
    this.isVolatile = storage.backend.isVolatile === true
  }

  /** Takes a turn at a redelivered message. `turn` is given a reason if it must dead-letter in place of running. */
  watch(
    delivery: Delivery,
    again: Redelivery,
    isAlone: boolean,
    turn: (doom?: string) => Step<Turn>
  ): Step<Turn | Suspect> {
    const reason = `${maxLostDeliveries} workers died or lost it while they handled it`
    const marked = (restore: Restore): Effect.Effect<Turn | Suspect, Error, unknown> =>
      Effect.gen(this, function* () {
        const earlier: Array<string> = []
        let deaths = 0
        for (const key of this.#keysOf(again)) {
          const found = yield* this.#storage.claim(this.#request(key, restore))
          if (found._tag === "Lease") {
            const step = earlier.length < maxLostDeliveries ? this.#byBrokersCount(again, turn) : turn(reason)
            return yield* this.#under(key, found, earlier, delivery, restore(step))
          }
          if (found._tag === "Held" && ++deaths >= deathsOfSuspect && !isAlone) return suspect
          earlier.push(key)
        }
        // Even the turn that runs no handler was fatal, as when decoding is what kills.
        return yield* this.#handling.deadLetter(delivery.plain.id, reason)
      })

    if (this.isVolatile && again.lost > deathsOfSuspect && !isAlone) return Effect.succeed(suspect)
    return Effect.catchAll(Effect.uninterruptibleMask(marked), (error) =>
      Effect.succeed<Turn>({ _tag: "Outage", reason: String(error) })
    )
  }

  /** For a message whose dead letter is stored, so that a redrive starts afresh. */
  clear(again: Redelivery): Effect.Effect<void> {
    return this.#forget([...this.#keysOf(again)])
  }

  #under(key: string, mark: Lease, earlier: ReadonlyArray<string>, delivery: Delivery, turn: Step<Turn>): Step<Turn> {
    heldMarks.add(key)
    return Effect.onExit(turn, (exit) => {
      heldMarks.delete(key)
      const ended = exit._tag === "Success" ? exit.value : undefined
      // The broker took it back under its handler, so nothing else counts this run.
      if (ended !== undefined && didRun(ended) && delivery.isLost?.() === true && earlier.length < maxLostDeliveries) {
        return Effect.ignore(mark.confirm(() => "", false))
      }
      return Effect.zipRight(mark.release, ended?._tag === "Ack" ? this.#forget(earlier) : Effect.void)
    })
  }

  // Those that waited behind the killer have its count. So a worker blames only the first, and gives the rest a run.
  #byBrokersCount({ lost }: Redelivery, turn: (doom?: string) => Step<Turn>): Step<Turn> {
    if (!this.isVolatile || lost < maxLostDeliveries || this.#hasBlamed) return turn()
    return Effect.tap(turn(`It was delivered ${lost} times and never settled`), ({ _tag }) => {
      this.#hasBlamed = _tag === "DeadLetter"
    })
  }

  *#keysOf({ identity }: Redelivery): Generator<string> {
    const { from, namespace } = this.#handling
    const stem = `idempotency:lost:${escapePart(namespace.name)}:${digestKey(JSON.stringify([from, identity]))}`
    for (let count = 0; count <= maxLostDeliveries; count++) yield fitKey(`${stem}:${count}`)
  }

  #request(key: string, restore: Restore): ClaimRequest {
    const limits = { ...limitsOf(this.#storage, {}), claimTtl: markTtl, retention: markTtl, maxRun: Infinity, wait: 0 }
    const metrics = { ...this.#handling.namespace.metrics, inFlight: () => {} }
    const caller = { restore, outer: undefined, metrics, startGrace: () => limits.grace }
    return { key, fingerprint: undefined, limits, batch: undefined, transaction: undefined, caller }
  }

  // A mark that this process holds is an equal message's. One that cannot be forgotten expires.
  #forget(keys: ReadonlyArray<string>): Effect.Effect<void> {
    const stale = keys.filter((key) => !heldMarks.has(key))
    return Effect.forEach(stale, (key) => forget(key, { force: true }), { discard: true }).pipe(
      Effect.provideService(Storage, this.#storage),
      Effect.ignore
    )
  }
}
