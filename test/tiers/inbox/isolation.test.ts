import { Effect, Fiber, Schema } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import { describe, expect, it } from "vitest"
import { entries as ways, transactionContract } from "./contract.js"
import { eventually, makeGate, messages, query, scenarioOn, tags } from "./harness.js"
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
    scenario(
      function* ({ blockedOn, entries, name, observe, worker, write }) {
        const [other, another] = yield* Effect.replicateEffect(worker({ sweepInterval: "1 hour" }), 2)
        const gate = makeGate()
        const first = yield* Effect.fork(ways.inbox("k", Effect.zipRight(write("k"), gate.pass), { name }))
        yield* gate.reached
        // A queued table lock stops the duplicates after their snapshot, until the first run has committed.
        const barrier = yield* Effect.fork(observe(`BEGIN; LOCK TABLE ${name}; COMMIT`))
        const queued = observe("SELECT FROM pg_locks WHERE relation = $1::regclass AND NOT granted", name)
        yield* eventually(Effect.map(queued, (rows) => rows.length > 0))
        const batch = Inbox.batch((unseen: ReadonlyArray<{ id: string }>) => write(...unseen.map(({ id }) => id)), {
          name
        })
        const single = yield* Effect.fork(Effect.exit(other(ways.inbox("k", write("k"), { name }))))
        const list = yield* Effect.fork(another(batch(messages("j", "k"))))
        yield* blockedOn("Lock", 2)
        yield* gate.open
        yield* Fiber.join(Fiber.zip(first, barrier))
        expect(tags([yield* Fiber.join(single), ...(yield* Fiber.join(list))])).toEqual(["ok", "ok", "ok"])
        expect(yield* entries).toEqual(["j", "k"])
      },
      { sweepInterval: "1 hour" }
    )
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
