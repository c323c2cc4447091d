import { Effect, Fiber, Schema } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import { describe, expect, it } from "vitest"
import { entries as ways, transactionContract } from "./contract.js"
import { makeGate, messages, query, scenarioOn, tags } from "./harness.js"
import { urlWith } from "./scenario.js"

const at = (level: string) => scenarioOn(() => urlWith(`default_transaction_isolation=${level.replace(" ", "\\ ")}`))

describe("the inbox under repeatable read", () => transactionContract(at("repeatable read"), ways.inbox))

describe.each(["read committed", "repeatable read", "serializable"])("under %s", (level) => {
  const scenario = at(level)

  it(
    "the handler runs at that level",
    scenario(function* ({ name }) {
      const handler = Effect.map(query("SHOW transaction_isolation"), ([row]) => row.transaction_isolation)
      expect(yield* ways.inbox("k", handler, { name, success: Schema.String })).toBe(level)
    })
  )

  it(
    "a duplicate whose transaction began before the first run committed is a replay",
    scenario(function* ({ blockedOn, entries, name, stall, worker, write }) {
      const late = yield* worker({ client: { applicationName: `${name}_late` } })
      const resume = yield* stall(
        (execute) =>
          `CREATE TRIGGER stall BEFORE INSERT ON ${name} WHEN (current_setting('application_name') = '${name}_late') ${execute}`
      )
      const batch = Inbox.batch((unseen: ReadonlyArray<{ id: string }>) => write(...unseen.map(({ id }) => id)), {
        name
      })
      const single = yield* Effect.fork(Effect.exit(late(ways.inbox("k", write("k"), { name }))))
      const list = yield* Effect.fork(late(batch(messages("j", "k"))))
      yield* blockedOn("Lock", 2)
      yield* ways.inbox("k", write("k"), { name })
      yield* resume
      expect(tags([yield* Fiber.join(single), ...(yield* Fiber.join(list))])).toEqual(["ok", "ok", "ok"])
      expect(yield* entries).toEqual(["j", "k"])
    })
  )

  it(
    "markers alone make no conflict between open transactions on different keys",
    scenario(function* ({ entries, name, write }) {
      const keys = ["a", "b", "c"]
      const gates = keys.map(makeGate)
      const fibers = yield* Effect.forEach(keys, (key, n) => {
        const handler = Effect.as(Effect.zipRight(write(key), gates[n].pass), key)
        const call = ways.inbox(key, handler, n === 0 ? { name } : { name, success: Schema.String })
        return Effect.zipLeft(Effect.fork(call), gates[n].reached)
      })
      const exits = yield* Effect.forEach(fibers, (fiber, n) => Effect.zipRight(gates[n].open, Fiber.await(fiber)))
      expect(tags(exits)).toEqual(["ok", "ok", "ok"])
      expect(yield* entries).toEqual(keys)
    })
  )
})
