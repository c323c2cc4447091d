import * as FiberId from "effect/FiberId"
import * as HashSet from "effect/HashSet"
import type { Limits } from "../core/limits.js"

/** What decides how much `grace` a running handler has left. Moments are in microseconds. */
export interface Graced {
  readonly limits: Limits
  readonly outer: Graced | undefined
  readonly isRunning: boolean
  readonly startedAt: number | undefined
  /** When its handler was interrupted. */
  readonly stoppedAt: number | undefined
  /** When its `grace`, and that of the guards inside it, began. */
  graceFrom: number | undefined
}

/** The grace of a caller that was interrupted, and has ended. */
export interface EndedGrace {
  /** When the interruption that it belongs to began. */
  readonly from: number
  readonly interruptor: FiberId.FiberId
  readonly endedAt: number
  /** True until the event loop moves on. What happens before that is a consequence of this grace's end. */
  isFresh: boolean
}

export const microsPerMilli = 1000
// Room for a Scope's other finalizers, which run between one fiber's end and the next one's interruption.
const longestGap = 1000 * microsPerMilli
const remembered = 32

// An id below zero marks a kind of interruption, such as a client's hang-up, and not one fiber.
const isSameFiber = (a: FiberId.FiberId, b: FiberId.FiberId): boolean =>
  HashSet.some(FiberId.ids(a), (id) => id >= 0 && HashSet.has(FiberId.ids(b), id))

/**
 * Starts a handler's `grace`, and gives the milliseconds that are left of it: a shutdown has one `grace` in all.
 * A Stream or a Scope interrupts its fibers in turn and waits for each, and Effect does not say that these belong
 * together. So an interruption counts as part of a recent one if it follows in the same turn of the event loop, or comes
 * from the same fiber within `longestGap`.
 */
export const graceLeft = (
  call: Graced,
  recent: ReadonlyArray<EndedGrace>,
  interruptor: FiberId.FiberId,
  now: number
): number => {
  const { startedAt = now } = call
  const { grace } = call.limits
  let from = call.graceFrom ?? now
  for (let outer = call.outer; outer !== undefined; outer = outer.outer) {
    // A guard that started after its outer handler was stopped is part of the clean-up, which nothing has interrupted.
    if (outer.isRunning && startedAt <= (outer.stoppedAt ?? now)) from = Math.min(from, outer.graceFrom ?? now)
  }
  for (const earlier of recent) {
    // Workers that a Scope has yet to reach go on taking jobs during a grace. A retry, in contrast, starts after it.
    const overlaps =
      startedAt <= earlier.from || startedAt < Math.min(earlier.endedAt, earlier.from + grace * microsPerMilli)
    if (earlier.from >= from || now - earlier.endedAt > longestGap || !overlaps) continue
    if (earlier.isFresh || isSameFiber(earlier.interruptor, interruptor)) from = earlier.from
  }
  call.graceFrom = from
  return Math.ceil(grace - (now - from) / microsPerMilli)
}

/** An interrupted caller's fiber has ended, so its interruptor can go on to the next. */
export const rememberGrace = (recent: Array<EndedGrace>, ended: Omit<EndedGrace, "isFresh">): void => {
  const earlier = { ...ended, isFresh: true }
  if (recent.push(earlier) > remembered) recent.shift()
  queueMicrotask(() => process.nextTick(() => (earlier.isFresh = false)))
}
