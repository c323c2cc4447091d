import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { setImmediate } from "node:timers"

/** A long computation, which yields wherever it can be paused. */
export type Steps<A> = Generator<undefined, A, undefined>

const sliceMillis = 10
// Up to this size, the worst body takes about one slice.
const smallBytes = 64 << 10
const largeBytes = 1 << 20

/** Lets the event loop take a turn. `Effect.yieldNow` would only let other fibers run, and no I/O. */
export const pause: Effect.Effect<void> = Effect.async((resume) => void setImmediate(resume, Exit.void))

/** Runs one slice now, and each further slice after a turn of the event loop. */
export const runSteps = <A>(steps: Steps<A>): Effect.Effect<A> => {
  let step = steps.next()
  const until = step.done ? 0 : performance.now() + sliceMillis
  while (!step.done && performance.now() < until) step = steps.next()
  return step.done ? Exit.succeed(step.value) : Effect.flatMap(pause, () => runSteps(steps))
}

export const runAtOnce = <A>(steps: Steps<A>): A => {
  let step = steps.next()
  while (!step.done) step = steps.next()
  return step.value
}

const medium = Effect.unsafeMakeSemaphore(1)
const large = Effect.unsafeMakeSemaphore(1)

/**
 * Makes the work on large bodies take turns: side by side, their slices would add up and their parsed forms would fill
 * the heap. There are two queues, so that 100 KB does not wait behind 10 MB.
 */
export const inTurn = <A>(bytes: number, work: () => Effect.Effect<A>): Effect.Effect<A> =>
  bytes <= smallBytes ? work() : (bytes <= largeBytes ? medium : large).withPermits(1)(Effect.flatMap(pause, work))

export type Named = readonly [name: string, ...rest: Array<unknown>]

// For a few items, Array.sort costs several times as much.
const insertionSort = <A extends Named>(items: Array<A>): Array<A> => {
  for (let index = 1; index < items.length; index++) {
    const item = items[index]!
    let place = index
    for (; place > 0 && item[0] < items[place - 1]![0]; place--) items[place] = items[place - 1]!
    items[place] = item
  }
  return items
}

/** A stable merge sort by UTF-16 code unit, which no locale changes. */
export function* sortByName<A extends Named>(items: Array<A>): Steps<Array<A>> {
  if (items.length <= 8) return insertionSort(items)
  const left = yield* sortByName(items.slice(0, items.length >> 1))
  const right = yield* sortByName(items.slice(left.length))
  for (let at = 0, l = 0, r = 0; at < items.length; at++) {
    if (at % 1024 === 16) yield
    const takeRight = l === left.length || (r < right.length && right[r]![0] < left[l]![0])
    items[at] = takeRight ? right[r++]! : left[l++]!
  }
  return items
}
