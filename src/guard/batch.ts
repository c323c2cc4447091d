import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberRef from "effect/FiberRef"
import { KeyReused } from "../core/Errors.js"
import { type Call, currentCall } from "./Call.js"
import { digestOf } from "../core/fingerprint.js"
import { replay } from "./replay.js"
import type { Namespace } from "./Namespace.js"
import { noteRun } from "./telemetry.js"
import { enter, isReuse, runAndSettle } from "../Idempotency.js"
import type { Found } from "../engine/Leases.js"
import { begin, claimInTransaction } from "../engine/TransactionLease.js"
import { type AnyHandler, type AnyOptions, guardMessages, keyReader } from "../tiers/guardMessages.js"
import { awaitStragglers } from "../tiers/inboxBatchWait.js"
import type { Guarded } from "../tiers/MessageOptions.js"

interface Item {
  readonly message: unknown
  key: string | undefined
  fingerprint: string | undefined
  exit: Exit.Exit<unknown, unknown> | undefined
}

type Work<A = void> = Effect.Effect<A, never, unknown>

const maxGroup = 1000
const repeatsAtOnce = 64

const isKeyed = (item: Item): item is Item & { key: string } => item.key !== undefined
const isOpen = (item: Item): boolean => item.exit === undefined

const stillInFlight = Symbol()

const answer = (call: Call, item: Item, found: Found): Effect.Effect<unknown, unknown> => {
  const key = item.key!
  if (found._tag !== "Unreadable" && isReuse(item.fingerprint, found)) return Exit.fail(new KeyReused({ key }))
  return found._tag === "Held" ? Exit.succeed(stillInFlight) : replay(call, key, found)
}

/** An item in flight elsewhere is left without an Exit. */
const finish = (item: Item, effect: Effect.Effect<unknown, unknown, unknown>): Work =>
  Effect.map(Effect.exit(effect), (exit) => {
    if (Exit.isFailure(exit) || exit.value !== stillInFlight) item.exit = exit
  })

export const guardBatches = (
  namespace: Namespace,
  handler: AnyHandler,
  options: AnyOptions
): Guarded<Iterable<unknown>, unknown, never, unknown, unknown> => {
  const handleAll: AnyHandler = (messages) =>
    Effect.flatMap(FiberRef.get(currentCall), (hold) => {
      hold!.isBatch = true
      return handler(messages)
    })
  // This checks the options, too.
  const { keyOf } = guardMessages(namespace, handler, options)
  const readKey = keyReader(namespace, options)

  const toItem = (message: unknown): Item => {
    const item: Item = { message, key: undefined, fingerprint: undefined, exit: undefined }
    try {
      const key = readKey(message)
      if (typeof key === "object") item.exit = Exit.fail(key)
      else if (key !== undefined) Object.assign(item, { key, fingerprint: digestOf(options.fingerprint?.(message)) })
    } catch (defect) {
      item.exit = Exit.die(defect)
    }
    return item
  }

  /** The guard's protocol without its wait. The call has the item's key, so a final error is stored. */
  const alone = (item: Item): Work =>
    finish(
      item,
      enter(
        () => ({ namespace, policy: options, key: item.key, fingerprint: options.fingerprint?.(item.message) }),
        (call) =>
          Effect.flatMap(claimInTransaction(call.transactions!, call, call.failure !== undefined), (found) => {
            if (found._tag !== "Hold") return answer(call, item, found)
            noteRun(call)
            return runAndSettle(call, found, handleAll([item.message]))
          })
      )
    )

  const enterKeyless = <A>(body: (call: Call) => Work<A>): Work<A> =>
    enter(() => ({ namespace, policy: options, key: undefined, fingerprint: undefined }), body) as Work<A>

  /** One transaction. Gives the items to try again in halves. */
  const together = (call: Call, items: ReadonlyArray<Item>): Work<ReadonlyArray<Item>> =>
    Effect.gen(function* () {
      const keyed = items.filter(isKeyed)
      const begun = yield* Effect.either(begin(call.transactions!, call, keyed, false))
      if (begun._tag === "Left") {
        for (const item of items) item.exit = Exit.fail(begun.left)
        return []
      }
      const hold = begun.right
      const seen = new Map<Item, Found>()
      hold.inTheWay.forEach((found, index) => found !== undefined && seen.set(keyed[index]!, found))
      if (hold.aborted) return yield* Effect.as(hold.release(), items)
      const unseen = items.filter((item) => !seen.has(item))
      call.metrics.runs(keyed.length - seen.size)
      call.metrics.keyless(items.length - keyed.length)
      const exit = yield* Effect.exit(
        unseen.length === 0 ? hold.release() : runAndSettle(call, hold, handleAll(unseen.map((item) => item.message)))
      )
      for (const [item, found] of seen) yield* finish(item, answer(call, item, found))
      if (Exit.isFailure(exit)) {
        call.metrics.releases(keyed.length - seen.size)
        return unseen
      }
      for (const item of unseen) item.exit = exit
      return []
    })

  const handleGroup = (items: ReadonlyArray<Item>): Work =>
    items.length === 1
      ? alone(items[0]!)
      : Effect.flatMap(
          enterKeyless((call) => together(call, items)),
          (failed) => Effect.forEach(Arr.chunksOf(failed, Math.ceil(failed.length / 2)), handleGroup, { discard: true })
        )

  /** Handles every item that is not in flight elsewhere, and waits for none. */
  const handleFree = (items: ReadonlyArray<Item>): Work =>
    Effect.gen(function* () {
      const keys = new Set<string>()
      const [repeats, firsts] = Arr.partition(items, ({ key }) => key === undefined || keys.size < keys.add(key).size)
      yield* Effect.forEach(Arr.chunksOf(firsts, maxGroup), handleGroup, { discard: true })
      if (repeats.length === 0) return
      const inFlight = new Set(firsts.filter(isOpen).map((item) => item.key))
      const ready = repeats.filter((item) => !inFlight.has(item.key))
      yield* Effect.forEach(ready, alone, { concurrency: repeatsAtOnce, discard: true })
    })

  const many = (messages: Iterable<unknown>): Work<unknown> =>
    Effect.gen(function* () {
      const items = Array.from(messages, toItem)
      yield* handleFree(items.filter(isOpen))
      const stragglers = items.filter(isOpen).filter(isKeyed)
      if (stragglers.length > 0) yield* enterKeyless((call) => awaitStragglers(call, stragglers, handleFree))
      return items.map((item) => item.exit)
    })
  return Object.assign(many, { keyOf })
}
