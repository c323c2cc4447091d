import * as Iterable from "effect/Iterable"
import type { Results } from "../Store.js"
import type { Claimed, KeyPlaces, Target } from "./claim.js"

/** A batch that has been settled. */
interface Settled {
  readonly target: Target
  readonly claimed: Claimed
  readonly results: Results
}

// Scanning from the start again may use one part in `restartShare` of the database's time, but is never put off longer
// than `longestRestartWait`.
const restartShare = 30
const longestRestartWait = 10_000
const maxStuckKeys = 1000
const maxPassedBatches = 16
const maxDepth = 10
// How many claims follow keys between two scans, for each batch's worth of keys that wait.
const followsPerScan = 3

/**
 * Where a relay looks next. It holds only hints: rows are picked by their state, and a relay that forgot all this
 * would publish the same messages in the same order, more slowly.
 *
 * The scan goes on from where it was, so as not to step over the same deleted and stuck rows for every batch. It
 * starts over as often as that is cheap, and so finds rows that committed late or that a dead relay left.
 *
 * The scan passes over keys that are in flight. Once their batch is settled, those are followed until they catch up.
 */
export class Search {
  readonly #batchSize: number
  #after = "0"
  #frontier = "0"
  /** Milliseconds that this pass has spent stepping over rows that it could not take, and when it last did so. */
  #wasted = 0
  #wastedAt = 0
  #starting = true
  /** The last scan found nothing and did not reach the end. To start over now could mean never getting past that. */
  #steppingOver = false
  #followsSinceScan = 0
  /** How many messages of each followed key a batch is made to hold. */
  #depth = 1
  /** Batches that were settled during a claim, which may yet report that it passed their keys. */
  #undecided: Array<Settled> | undefined
  readonly #passed = new Set<string>()
  readonly #skip = new Set<string>()
  /** The keys that are known to have a next message, each with the `seq` of its last. */
  readonly toFollow: Map<string, string> = new Map()
  /** Stuck keys whose rows every scan has to step over, each with the first such row. */
  readonly toShelve: Map<string, string> = new Map()

  constructor(batchSize: number) {
    this.#batchSize = batchSize
  }

  /**
   * Scans alternate with following keys, so that neither starves the other. A scan can find ten times as many keys as
   * one claim can follow, so the more keys wait, the more claims follow them.
   */
  next(now: number): Target {
    this.#undecided ??= []
    const frontier = this.#frontier
    if (this.#followsSinceScan++ < (followsPerScan * this.toFollow.size) / this.#batchSize) {
      const keys = take(this.toFollow, Math.max(1, Math.floor(this.#batchSize / this.#depth)))
      return { _tag: "Keys", keys, frontier }
    }
    this.#followsSinceScan = 0
    // In absolute terms, so that a clock set back does not put the restart off.
    const isDue = Math.abs(now - this.#wastedAt) >= Math.min(this.#wasted * restartShare, longestRestartWait)
    if (isDue && !this.#steppingOver) {
      this.#after = "0"
      this.#wasted = 0
      this.#starting = true
      this.#skip.clear()
    }
    return { _tag: "Scan", after: this.#after, skip: [...this.#skip, ...this.toFollow.keys()], frontier }
  }

  /** Takes note of the claim for the last target. */
  record(claimed: Claimed, now: number): void {
    for (const [key, seq] of claimed.stuck) {
      if (this.#skip.size < maxStuckKeys) this.#skip.add(key)
      if (this.toShelve.size < maxStuckKeys && !this.toShelve.has(key)) this.toShelve.set(key, seq)
    }
    // A key leaves this set when our own batch of it settles, so the keys of other relays' batches would pile up.
    if (this.#passed.size > maxPassedBatches * this.#batchSize) this.#passed.clear()
    for (const key of claimed.passed) this.#passed.add(key)
    for (const batch of this.#undecided ?? []) this.#follow(batch)
    this.#undecided = undefined

    if (this.#followsSinceScan > 0) return
    this.#after = claimed.reached ?? this.#after
    if (Number(this.#after) > Number(this.#frontier)) this.#frontier = this.#after
    this.#steppingOver = claimed.count === 0 && !claimed.atEnd
    if (this.#starting || this.#steppingOver) {
      this.#wasted += claimed.cost
      this.#wastedAt = now
    }
    this.#starting = false
  }

  /**
   * Takes note of what became of a batch. Following few keys, many messages each, saves look-ups, but a key's messages
   * are sent one by one. So the next batch asks each key for one more message than the broker confirmed in this one.
   */
  settled(batch: Settled): void {
    const { results, target } = batch
    if (target._tag === "Keys") {
      this.#depth = Math.min(maxDepth, Math.round(results.confirmed.length / target.keys.length) + 1)
    }
    if (this.#undecided === undefined) this.#follow(batch)
    else this.#undecided.push(batch)
  }

  /** Remembers a batch's keys that may have more rows behind the scan. When too many wait, its next pass finds them. */
  #follow({ claimed, results: { confirmed, failed }, target }: Settled): void {
    const advanced = new Map<string, string>()
    for (const { keyHash, seq } of confirmed) if (keyHash !== undefined) advanced.set(keyHash, seq)
    for (const { row } of failed) if (row.keyHash !== undefined) advanced.delete(row.keyHash)
    const wasCutShort = confirmed.length + failed.length < claimed.count
    const frontier = Number(target.frontier)
    for (const [key, seq] of advanced) {
      const lags = this.#passed.delete(key) || wasCutShort || Number(seq) <= frontier
      if (lags && this.toFollow.size < 4 * this.#batchSize) this.toFollow.set(key, seq)
    }
  }
}

/** Removes the first few keys, and gives them. */
export const take = (keys: Map<string, string>, count: number): KeyPlaces => {
  const taken = Array.from(Iterable.take(keys, count))
  for (const [key] of taken) keys.delete(key)
  return taken
}
