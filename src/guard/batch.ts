import * as Arr from "effect/Array"
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { InFlight, type InvalidKey } from "../core/Errors.js"
import { digestOf } from "../core/fingerprint.js"
import type { Lease, Wanted } from "../core/Lease.js"
import { acquire, enter } from "./acquire.js"
import type { Call } from "./Call.js"
import type { Namespace } from "./Namespace.js"
import type { AnyEffect } from "./Options.js"
import type { AnyPolicy } from "./policy.js"
import { answerDuplicate } from "./replay.js"
import { runAndSettle, settle } from "./settle.js"

/** A handler of many messages in one transaction, and how to read each message. */
export interface Batched {
  readonly namespace: Namespace
  readonly policy: AnyPolicy
  readonly keyOf: (message: unknown) => string | undefined | InvalidKey
  readonly inputOf: (message: unknown) => unknown
  readonly handler: (messages: ReadonlyArray<unknown>) => AnyEffect
}

/** A message of a batch. While it is in flight elsewhere it has no Exit. */
interface Item {
  readonly message: unknown
  key: string | undefined
  fingerprint: string | undefined
  exit: Exit.Exit<unknown, unknown> | undefined
}

type Items = ReadonlyArray<Item>

// A group is the part of a batch that shares one transaction.
const maxGroup = 1000
const repeatsAtOnce = 64
// Asking about a key that a large batch holds takes a millisecond, so a poll asks about only some.
const keysPerPoll = 64
// As the guard answers for a key in an open transaction, whose age it cannot see.
const retryAfter = Duration.seconds(1)
const stillInFlight = Symbol("stillInFlight")
const onInFlight = Exit.succeed(stillInFlight)

const isKeyed = (item: Item): item is Item & Wanted => item.key !== undefined
const isOpen = (item: Item): boolean => item.exit === undefined

/** Gives each message's Exit. It first handles all that are free, and then gives the rest one `wait` together. */
export const guardBatch = (batched: Batched, messages: Iterable<unknown>): AnyEffect =>
  Effect.gen(function* () {
    const items = Array.from(messages, (message) => toItem(batched, message))
    yield* handleFree(batched, items.filter(isOpen))
    const stragglers = items.filter(isOpen).filter(isKeyed)
    if (stragglers.length > 0) yield* enterGroup(batched, [], (call) => awaitStragglers(batched, call, stragglers))
    return items.map((item) => item.exit)
  })

const toItem = ({ inputOf, keyOf }: Batched, message: unknown): Item => {
  const item: Item = { message, key: undefined, fingerprint: undefined, exit: undefined }
  try {
    const key = keyOf(message)
    if (typeof key === "object") item.exit = Exit.fail(key)
    else if (key !== undefined) Object.assign(item, { key, fingerprint: digestOf(inputOf(message)) })
  } catch (defect) {
    item.exit = Exit.die(defect)
  }
  return item
}

const wantedIn = (items: Items): Array<Wanted> =>
  items.filter(isKeyed).map(({ fingerprint, key }) => ({ key, fingerprint }))

const enterGroup = <A>(
  { namespace, policy }: Batched,
  items: Items,
  body: (call: Call) => AnyEffect<A>
): AnyEffect<A> =>
  enter(() => ({ namespace, policy, key: undefined, fingerprint: undefined, batch: wantedIn(items), onInFlight }), body)

const handleFree = Effect.fnUntraced(function* (batched: Batched, items: Items) {
  const keys = new Set<string>()
  const [repeats, firsts] = Arr.partition(items, ({ key }) => key === undefined || keys.size < keys.add(key).size)
  for (const group of Arr.chunksOf(firsts, maxGroup)) yield* handleGroup(batched, group)
  if (repeats.length === 0) return
  const inFlight = new Set(firsts.filter(isOpen).map((item) => item.key))
  const ready = repeats.filter((item) => !inFlight.has(item.key))
  yield* Effect.forEach(ready, (item) => alone(batched, item), { concurrency: repeatsAtOnce, discard: true })
})

/** What fails together is tried again in halves, until the bad message fails alone. */
const handleGroup = (batched: Batched, items: Items): AnyEffect =>
  Effect.gen(function* () {
    if (items.length === 1) return yield* alone(batched, items[0]!)
    const claimed = enterGroup(batched, items, (call) =>
      acquire(call, (lease) => together(batched, call, lease, items))
    )
    const tried = yield* Effect.either(claimed as AnyEffect<Items | undefined>)
    if (tried._tag === "Left") return items.forEach((item) => (item.exit = Exit.fail(tried.left)))
    const failed = tried.right ?? items
    for (const half of Arr.chunksOf(failed, Math.ceil(failed.length / 2))) yield* handleGroup(batched, half)
  })

/** One transaction. Gives the items to try again. */
const together = Effect.fnUntraced(function* ({ handler }: Batched, call: Call, lease: Lease, items: Items) {
  if (lease.transaction?.isAborted === true) return yield* settle(call, lease, undefined, Effect.succeed(items))
  const found = new Map(items.filter(isKeyed).map((item, index) => [item as Item, lease.transaction?.inTheWay[index]]))
  const unseen = items.filter((item) => found.get(item) === undefined)
  const claimed = (call.batchKeys = unseen.filter(isKeyed).map((item) => item.key))
  call.metrics.runs(claimed.length)
  call.metrics.keyless(unseen.length - claimed.length)
  const run = Effect.suspend(() => handler(unseen.map((item) => item.message)))
  const exit = yield* Effect.exit(
    unseen.length === 0 ? settle(call, lease, undefined, Effect.void) : runAndSettle(call, lease, run)
  )
  for (const [item, record] of found) {
    if (record !== undefined) yield* finish(item, answerDuplicate(call, item as Wanted, record))
  }
  if (Exit.isSuccess(exit)) for (const item of unseen) item.exit = exit
  else call.metrics.releases(claimed.length)
  return Exit.isSuccess(exit) ? [] : unseen
})

/** The call has the item's own key, so a final error is stored. */
const alone = ({ handler, inputOf, namespace, policy }: Batched, item: Item): AnyEffect => {
  const { key, message } = item
  const guarded = enter(
    () => ({ namespace, policy, key, fingerprint: inputOf(message), batch: wantedIn([item]), onInFlight }),
    (call) =>
      acquire(call, (lease) => {
        if (key === undefined) call.metrics.keyless(1)
        return runAndSettle(
          call,
          lease,
          Effect.suspend(() => handler([message]))
        )
      })
  )
  return finish(item, guarded)
}

const finish = (item: Item, work: AnyEffect): AnyEffect =>
  Effect.map(Effect.exit(work), (exit) => {
    if (Exit.isFailure(exit) || exit.value !== stillInFlight) item.exit = exit
  })

/** Polls, and holds no connection in between. */
const awaitStragglers = Effect.fnUntraced(function* (batched: Batched, call: Call, all: ReadonlyArray<Item & Wanted>) {
  const { wait } = call.limits
  const since = yield* Clock.currentTimeNanos
  const elapsed = Effect.map(Clock.currentTimeNanos, (now) => Number(now - since) / 1e6)
  call.metrics.inFlight(all.length)
  let left = all
  for (let from = 0, waited = 0; left.length > 0 && (waited = yield* elapsed) < wait; from += keysPerPoll) {
    const distinct = [...new Map(left.map((item) => [item.key, item])).values()]
    if (from >= distinct.length) from = 0
    const sample = distinct.slice(from, from + keysPerPoll)
    yield* call.restore(call.store.pause(sample[0]!.key, waited, wait))
    if (distinct.length > keysPerPoll && (yield* call.restore(anyChanged(batched, sample))) === false) continue
    yield* call.restore(handleFree(batched, left))
    left = left.filter(isOpen)
  }
  for (const item of left) item.exit = Exit.fail(new InFlight({ key: item.key, retryAfter }))
})

const anyChanged = (batched: Batched, sample: Items): AnyEffect =>
  enterGroup(batched, sample, (call) =>
    acquire(call, (lease) => {
      const isUnchanged = lease.transaction?.inTheWay.every((found) => found?._tag === "Held") === true
      return settle(call, lease, undefined, Effect.succeed(!isUnchanged))
    }).pipe(Effect.orElseSucceed(() => true))
  )
