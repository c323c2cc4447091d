import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberRef from "effect/FiberRef"
import { KeyReused } from "../Errors.js"
import { type Call, currentHold } from "../guard/Call.js"
import { digestOf } from "../guard/fingerprint.js"
import { replay } from "../guard/replay.js"
import type { Space } from "../guard/Space.js"
import { enter, isReuse, runAndSettle } from "../Idempotency.js"
import { begin } from "../storage/TransactionHold.js"
import { type AnyHandler, type AnyOptions, guardMessages, keyReader } from "./guardMessages.js"
import type { Guarded } from "./MessageOptions.js"

interface Item {
  readonly message: unknown
  key: string | undefined
  fingerprint: string | undefined
  exit: Exit.Exit<unknown, unknown> | undefined
}

type Work<A = void> = Effect.Effect<A, never, unknown>

const maxGroup = 1000
const stragglersAtOnce = 64

export const guardBatches = (
  space: Space,
  handler: AnyHandler,
  options: AnyOptions
): Guarded<Iterable<unknown>, unknown, never, unknown, unknown> => {
  const handleAll: AnyHandler = (messages) =>
    Effect.flatMap(FiberRef.get(currentHold), (hold) => {
      hold!.isBatch = true
      return handler(messages)
    })
  const single = guardMessages(space, (message) => handleAll([message]), options)
  const readKey = keyReader(space, options)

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

  const finish = (item: Item, effect: Effect.Effect<unknown, unknown, unknown>): Work =>
    Effect.map(Effect.exit(effect), (exit) => void (item.exit = exit))

  /** One transaction. Gives the items to try again in halves; those in flight elsewhere are left without an Exit. */
  const together = (call: Call, items: ReadonlyArray<Item>): Work<ReadonlyArray<Item>> =>
    Effect.gen(function* () {
      const keyed = items.filter((item): item is Item & { key: string } => item.key !== undefined)
      const begun = yield* Effect.either(begin(call.transactions!, call, keyed, false))
      if (begun._tag === "Left") {
        for (const item of items) item.exit = Exit.fail(begun.left)
        return []
      }
      const hold = begun.right
      const seen = new Map<Item, NonNullable<(typeof hold.inTheWay)[number]>>()
      hold.inTheWay.forEach((found, index) => found !== undefined && seen.set(keyed[index]!, found))
      if (hold.aborted) return yield* Effect.as(hold.release(), items)
      const unseen = items.filter((item) => !seen.has(item))
      call.metrics.runs(keyed.length - seen.size)
      call.metrics.keyless(items.length - keyed.length)
      const exit = yield* Effect.exit(
        unseen.length === 0 ? hold.release() : runAndSettle(call, hold, handleAll(unseen.map((item) => item.message)))
      )
      for (const [item, found] of seen) {
        const key = item.key!
        if (found._tag !== "Unreadable" && isReuse(item.fingerprint, found))
          item.exit = Exit.fail(new KeyReused({ key }))
        else if (found._tag !== "Held") yield* finish(item, replay(call, key, found))
      }
      if (Exit.isFailure(exit)) {
        call.metrics.releases(keyed.length - seen.size)
        return unseen
      }
      for (const item of unseen) item.exit = exit
      return []
    })

  const handleGroup = (items: ReadonlyArray<Item>): Work => {
    if (items.length === 1) return finish(items[0]!, single(items[0]!.message))
    const request = { space, policy: options, key: undefined, fingerprint: undefined }
    const attempt = enter(
      () => request,
      (call) => together(call, items)
    ) as Work<ReadonlyArray<Item>>
    return Effect.flatMap(attempt, (failed) =>
      Effect.forEach(Arr.chunksOf(failed, Math.ceil(failed.length / 2)), handleGroup, { discard: true })
    )
  }

  const many = (messages: Iterable<unknown>): Work<unknown> =>
    Effect.gen(function* () {
      const items = Array.from(messages, toItem)
      const keys = new Set<string>()
      const firsts = items.filter(
        ({ exit, key }) => exit === undefined && (key === undefined || keys.size < keys.add(key).size)
      )
      yield* Effect.forEach(Arr.chunksOf(firsts, maxGroup), handleGroup, { discard: true })
      // What is left was in flight elsewhere, or twice in the list. Each waits as any duplicate does.
      const left = items.filter((item) => item.exit === undefined)
      yield* Effect.forEach(left, (item) => handleGroup([item]), { concurrency: stragglersAtOnce, discard: true })
      return items.map((item) => item.exit)
    })
  return Object.assign(many, { keyOf: single.keyOf })
}
