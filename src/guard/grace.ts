import * as FiberId from "effect/FiberId"
import * as HashSet from "effect/HashSet"
import type { Hold } from "../engine/Leases.js"

/** A caller's wait for its handler, after an interruption. */
interface Wait {
  /** When the interruption that it belongs to began. */
  readonly from: number
  readonly interruptor: FiberId.FiberId
  readonly endedAt: number
  /** True until the event loop moves on. What happens before that is a consequence of this wait's end. */
  isFresh: boolean
}

// Room for a Scope's other finalizers, which run between one fiber's end and the next one's interruption.
const longestGap = 1000
const remembered = 32

// An id below zero marks a kind of interruption, such as a client's hang-up, and not one fiber.
const isSameFiber = (a: FiberId.FiberId, b: FiberId.FiberId): boolean =>
  HashSet.some(FiberId.ids(a), (id) => id >= 0 && HashSet.has(FiberId.ids(b), id))

// Workers that a Scope has yet to reach go on taking jobs during the grace. A retry, in contrast, starts after the wait.
const overlaps = ({ claimant, since }: Hold, wait: Wait): boolean =>
  since <= wait.from || since < Math.min(wait.endedAt, wait.from + claimant.limits.grace)

/**
 * Tells when the interruption that has reached a handler began, so that it has one `grace` in all. A Stream or a Scope
 * interrupts its fibers in turn and waits for each, and Effect does not say that these belong together. So an
 * interruption counts as part of the previous one if it follows in the same turn of the event loop, or comes from the
 * same fiber within `longestGap`.
 */
export class Interruptions {
  readonly #recent: Array<Wait> = []
  readonly #announced = new WeakMap<FiberId.FiberId, number>()

  /** For a caller that gives handlers their grace itself, starting at `from`: the id to interrupt them with afterwards. */
  announce(from: number): FiberId.FiberId {
    const interruptor = FiberId.unsafeMake()
    this.#announced.set(interruptor, from)
    return interruptor
  }

  /** When the handler's `grace` starts to count. */
  beganAt(hold: Hold, interruptor: FiberId.FiberId, now: number): number {
    let from = this.#announced.get(interruptor) ?? now
    for (let outer = hold.claimant.outer; outer !== undefined; outer = outer.claimant.outer) {
      // Each Layer counts time from its own start.
      const shift = outer.holds === hold.holds ? 0 : now - outer.holds.background.now()
      // A guard that started after its outer handler was stopped is part of the clean-up, which nothing has interrupted.
      if (outer.running && hold.since <= outer.stoppedAt + shift) from = Math.min(from, outer.graceFrom + shift)
    }
    for (const wait of this.#recent) {
      if (wait.from >= from || now - wait.endedAt > longestGap || !overlaps(hold, wait)) continue
      if (wait.isFresh || isSameFiber(wait.interruptor, interruptor)) from = wait.from
    }
    return from
  }

  /** An interrupted caller's fiber has ended, so its interruptor can go on. */
  ended(from: number, interruptor: FiberId.FiberId, now: number): void {
    const wait = { from, interruptor, endedAt: now, isFresh: true }
    if (this.#recent.push(wait) > remembered) this.#recent.shift()
    queueMicrotask(() => process.nextTick(() => (wait.isFresh = false)))
  }
}
