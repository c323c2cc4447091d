import { Effect, Fiber, Layer, Option } from "effect"
import { claim, downstreamKey, Storage, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as Inbox from "effect-idempotency/inbox"
import * as QueueTier from "effect-idempotency/queue"
import { describe, expect, it } from "vitest"
import { storages } from "../../support/storages.js"
import { defectOf, eventually, ids, makeGate, messages, nested, patient, query, tags } from "./harness.js"
import { scenario } from "./scenario.js"

type Choice = { readonly transaction?: "outside" }

const ways = (handler: Effect.Effect<void, unknown, unknown>, choice: Choice) => [
  withIdempotency(handler, { name: "guard", key: "k", ...choice }),
  claim({ name: "claim", key: "k", ...choice }).pipe(
    Effect.flatMap((claimed) => (claimed._tag === "Claimed" ? Effect.tap(handler, claimed.confirm) : Effect.void)),
    Effect.scoped
  ),
  QueueTier.withIdempotency(() => handler, { subscriber: "s", ...choice })({ id: "k" }),
  EventTier.withIdempotency(() => handler, { name: "n", ...choice })({ id: "k" }),
  CommandTier.withIdempotency(() => handler, { name: "n", principal: null, ...choice })({ idempotencyKey: "k" })
]

describe.each(storages)("on $name", ({ fresh }) => {
  const withStorage = Effect.map(
    Effect.flatMap(fresh, (worker) => Layer.build(worker(patient))),
    (context) => Effect.provide(context)
  )

  it(
    "a guard inside an SQL transaction is a defect before the claim, and the message is not lost",
    scenario(function* ({ entries, name, write }) {
      const provide = yield* withStorage
      const calls = ways(write("a"), {}).map((call) => provide(call))
      for (const call of calls) {
        for (const inside of [nested(call), Inbox.withIdempotency(() => call, { name })({ id: "m" })]) {
          expect(yield* defectOf(inside)).toMatch(/PostgresStorage\.transaction.*outside/)
        }
      }
      expect(yield* entries).toEqual([])
      yield* Effect.all(calls)
      expect(yield* entries).toHaveLength(calls.length)
    })
  )

  it(
    'an "outside" marker stands when the transaction rolls back',
    scenario(function* () {
      const provide = yield* withStorage
      let emails = 0
      const calls = ways(
        Effect.sync(() => void emails++),
        { transaction: "outside" }
      )
      yield* provide(Effect.flip(nested(Effect.zipRight(Effect.all(calls), Effect.fail("busy")))))
      yield* provide(nested(Effect.all(calls)))
      yield* provide(Effect.all(calls))
      expect(emails).toBe(calls.length)
    })
  )

  it(
    'an "outside" email is sent once by an inbox handler that fails and is retried',
    scenario(function* ({ entries, name, write }) {
      const provide = yield* withStorage
      const emails: Array<string> = []
      const email = Effect.map(downstreamKey, (key) => void emails.push(key)).pipe(
        withIdempotency({ name: "email", key: "k", transaction: "outside" })
      )
      const deliver = (ending: Effect.Effect<void, string>) =>
        provide(
          Inbox.withIdempotency(() => Effect.all([write("a"), email, ending], { discard: true }), { name })({ id: "k" })
        )
      expect(yield* Effect.flip(deliver(Effect.fail("busy")))).toBe("busy")
      yield* Effect.replicateEffect(deliver(Effect.void), 2)
      expect(emails).toHaveLength(1)
      expect(yield* entries).toEqual(["a"])
    })
  )
})

describe('"outside" on the Layer of the inbox itself', () => {
  it.each([1, 4])("sends each email once when handlers hold all of a pool of %i", (maxConnections) =>
    scenario(
      function* ({ entries, name, write }) {
        const all = ids(3 * maxConnections)
        const emails: Array<string> = []
        const failed = new Set<string>()
        const saturated = yield* Effect.makeLatch()
        let entered = 0
        const handler = ({ id }: { id: string }) =>
          Effect.gen(function* () {
            yield* write(id)
            if (++entered === maxConnections) yield* saturated.open
            yield* saturated.await
            yield* withIdempotency(
              Effect.sync(() => void emails.push(id)),
              { name: "email", key: id, transaction: "outside" }
            )
            if (failed.size < failed.add(id).size) yield* Effect.fail("busy")
          })
        const inbox = Inbox.withIdempotency(handler, { name })
        const deliver = Effect.forEach(messages(...all), (message) => Effect.exit(inbox(message)), {
          concurrency: "unbounded"
        })
        expect(tags(yield* deliver)).toEqual(all.map(() => "busy"))
        expect(tags(yield* deliver)).toEqual(all.map(() => "ok"))
        expect(emails.sort()).toEqual(all)
        expect(yield* entries).toEqual(all)
      },
      { client: { maxConnections } }
    )()
  )

  it(
    "claims, renews and confirms apart from the transaction, even an aborted one",
    scenario(
      function* ({ markers, name, worker, observe }) {
        const other = yield* worker()
        const gate = makeGate()
        const abort = Effect.ignore(query("SELECT 1 / 0"))
        const email = withIdempotency(gate.pass, { name, key: "k", transaction: "outside", claimTtl: "300 millis" })
        const inbox = Inbox.withIdempotency(() => Effect.all([abort, email, Effect.fail("busy")], { discard: true }), {
          name
        })
        const first = yield* Effect.fork(Effect.flip(inbox({ id: "k" })))
        yield* gate.reached
        const lapse = Effect.map(observe(`SELECT max(lapses_at)::text AS at FROM ${name}`), (rows) => rows[0].at)
        const before = yield* lapse
        yield* eventually(Effect.map(lapse, (now) => now !== null && now !== before))
        yield* gate.open
        expect(yield* Fiber.join(first)).toBe("busy")
        const key = `idempotency:effect:${name}:k`
        expect(yield* markers).toEqual([key])
        expect(Option.getOrThrow(yield* other(Storage.inspect(key))).state).toBe("processed")
      },
      { client: { maxConnections: 1 }, sweepInterval: "1 hour" }
    )
  )
})
