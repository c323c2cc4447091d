import { Effect, Fiber } from "effect"
import { downstreamKey, withIdempotency } from "effect-idempotency"
import * as Inbox from "effect-idempotency/inbox"
import { describe, expect, it } from "vitest"
import { awkwardTexts } from "./contract.js"
import { Declined, ids, makeGate, messages, nested, query, tags, type World } from "./harness.js"
import { scenario } from "./scenario.js"

interface Message {
  readonly id?: string | undefined
  readonly source?: string
  readonly amount?: number
}

/** A batch handler that writes its messages' ids, then does `after`. */
const recording = (
  { name, write }: World,
  after: (ids: Array<string>) => Effect.Effect<unknown, unknown, unknown> = () => Effect.void,
  options: object = {}
) => {
  const calls: Array<Array<string>> = []
  const handler = (unseen: ReadonlyArray<Message>) => {
    const given = unseen.map(({ id }) => id ?? "keyless")
    calls.push(given)
    return Effect.asVoid(Effect.zipRight(write(...given), after(given)))
  }
  return { calls, batch: Inbox.batch(handler, { name, ...options }) }
}

const allOk = (count: number) => Array.from({ length: count }, () => "ok")

describe("Inbox.batch", () => {
  it(
    "commits a list's markers and writes in one transaction",
    scenario(function* (world) {
      const { batch, calls } = recording(world)
      expect(tags(yield* batch(new Set(messages("c", "a", "b"))))).toEqual(allOk(3))
      expect(calls).toEqual([["c", "a", "b"]])
      expect(yield* world.markers).toEqual(messages("a", "b", "c").map(batch.keyOf))
      const writers = yield* world.observe(
        `SELECT xmin::text FROM ${world.name} UNION SELECT xmin::text FROM ${world.ledger}`
      )
      expect(writers).toHaveLength(1)
    })
  )

  it(
    "gives the handler only unseen messages, and shares markers with Inbox.withIdempotency",
    scenario(function* (world) {
      const { batch, calls } = recording(world)
      const single = Inbox.withIdempotency(({ id }: { id: string }) => world.write(id), { name: world.name })
      yield* single({ id: "b" })
      expect(tags(yield* batch(messages("a", "b", "c")))).toEqual(allOk(3))
      expect(tags(yield* batch(messages("c", "b", "a")))).toEqual(allOk(3))
      expect(tags(yield* batch(messages("a")))).toEqual(allOk(1))
      expect(yield* batch([])).toEqual([])
      yield* single({ id: "c" })
      expect(calls).toEqual([["a", "c"]])
      expect(yield* world.entries).toEqual(["a", "b", "c"])
      expect([yield* world.counted("runs"), yield* world.counted("replays")]).toEqual([3, 6])
    })
  )

  it(
    "runs a repeat within the list once, a keyless message always, and one id once for each source",
    scenario(function* (world) {
      const { batch, calls } = recording(world)
      const list = [{ id: "a" }, {}, { id: "a" }, {}, { id: "a", source: "eu" }, { id: "a" }]
      expect(tags([...(yield* batch(list)), ...(yield* batch(list))])).toEqual(allOk(12))
      expect(calls).toEqual([
        ["a", "keyless", "keyless", "a"],
        ["keyless", "keyless"]
      ])
      expect(yield* world.markers).toHaveLength(2)
    })
  )

  it.each([
    ["fails", () => Effect.fail("bad"), "bad"],
    ["dies", () => Effect.die("bug"), "defect"],
    ["breaks its SQL", () => query("SELECT 1 / 0"), "SqlError"],
    ["swallows an SQL error", () => Effect.ignore(query("SELECT 1 / 0")), "StorageError"],
    ["breaks a deferred constraint", (world: World) => world.write("twice", "twice"), "StorageError"]
  ])("commits the others when one message %s", (_, fault, tag) =>
    scenario(function* (world) {
      yield* world.observe(`ALTER TABLE ${world.ledger} ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED`)
      const all = ids(64)
      const bad = all[37]
      const { batch, calls } = recording(world, (given) => (given.includes(bad) ? fault(world) : Effect.void))
      expect(tags(yield* batch(messages(...all)))).toEqual(all.map((id) => (id === bad ? tag : "ok")))
      expect(yield* world.entries).toEqual(all.filter((id) => id !== bad))
      expect(calls.length).toBeLessThanOrEqual(2 * Math.log2(all.length) + 1)

      const mended = recording(world)
      expect(tags(yield* mended.batch(messages(...all)))).toEqual(allOk(64))
      expect(mended.calls).toEqual([[bad]])
    })()
  )

  it(
    "acks no copy of a bad message, and still acks processed ones when every other fails",
    scenario(function* (world) {
      yield* recording(world).batch(messages("seen"))
      const { batch } = recording(world, () => Effect.fail("down"))
      const exits = yield* batch([...messages("a", "seen", "a", "b"), {}])
      expect(tags(exits)).toEqual(["down", "ok", "down", "down", "down"])
      expect(yield* world.entries).toEqual(["seen"])
      expect(yield* world.markers).toHaveLength(1)
    })
  )

  it(
    "stores a final error for the message that causes it alone",
    scenario(function* (world) {
      const decline = (given: Array<string>) => (given.includes("b") ? new Declined({ reason: "no" }) : Effect.void)
      const { batch, calls } = recording(world, decline, { failure: Declined })
      yield* batch(messages("a", "seen"))
      // With the rest of its list processed, "b" is alone in its first call too.
      for (const list of [messages("a", "b"), messages("c", "b", "d"), messages("b", "a")]) {
        expect(tags(yield* batch(list))).toEqual(list.map(({ id }) => (id === "b" ? "Declined" : "ok")))
      }
      expect(calls.at(-1)).toEqual(["c", "d"])
      expect(yield* world.entries).toEqual(["a", "c", "d", "seen"])
    })
  )

  it(
    "never blames a final error on the other messages of its call",
    scenario(function* (world) {
      const decline = (given: Array<string>) => (given.includes("b") ? new Declined({ reason: "no" }) : Effect.void)
      const { batch } = recording(world, decline, { failure: Declined })
      const list = messages("a", "b", "c", "d")
      for (const exits of yield* Effect.replicateEffect(batch(list), 2))
        expect(tags(exits)).toEqual(["ok", "Declined", "ok", "ok"])
      expect(yield* world.entries).toEqual(["a", "c", "d"])
    })
  )

  it(
    "fails a bad key, a throwing key function and a reused key alone",
    scenario(function* (world) {
      const { batch, calls } = recording(world, undefined, {
        key: (message: Message) => message.id!.trim(),
        fingerprint: (message: Message) => message.amount
      })
      yield* batch([{ id: "a", amount: 1 }])
      const list = [
        { id: " " },
        {},
        { id: "a", amount: 2 },
        { id: "b", amount: 1 },
        { id: "b", amount: 2 },
        { id: "a", amount: 1 }
      ]
      expect(tags(yield* batch(list))).toEqual(["InvalidKey", "defect", "KeyReused", "ok", "KeyReused", "ok"])
      expect(calls).toEqual([["a"], ["b"]])
    })
  )

  it(
    "keeps awkward keys apart",
    scenario(function* (world) {
      const { batch, calls } = recording(world)
      yield* Effect.replicateEffect(batch(messages(...awkwardTexts)), 2)
      expect(calls).toEqual([awkwardTexts])
      expect((yield* world.markers).sort()).toEqual(
        messages(...awkwardTexts)
          .map(batch.keyOf)
          .sort()
      )
    })
  )

  it.each([
    ["commits", Effect.void],
    ["fails", Effect.fail("busy")]
  ])("commits the rest at once, and acks a message in flight only after its holder %s", (_, ending) =>
    scenario(function* (world) {
      const other = yield* world.worker()
      const gate = makeGate()
      const held = Inbox.withIdempotency(() => Effect.all([world.write("b"), gate.pass, ending], { discard: true }), {
        name: world.name
      })
      const holder = yield* Effect.fork(other(Effect.exit(held({ id: "b" }))))
      yield* gate.reached
      const impatient = recording(world, undefined, { wait: "0 millis" })
      expect(tags(yield* impatient.batch(messages("a", "b")))).toEqual(["ok", "InFlight"])
      const before = yield* world.counted("in_flight")
      const running = yield* Effect.fork(recording(world).batch(messages("b", "c", "d")))
      yield* world.waiting(before + 1)
      expect(yield* world.entries).toEqual(["a", "c", "d"])
      yield* gate.open
      yield* Fiber.join(holder)
      expect(tags(yield* Fiber.join(running))).toEqual(allOk(3))
      expect(yield* world.entries).toEqual(["a", "b", "c", "d"])
    })()
  )

  it(
    "commits the rest of a large list while one of its messages is in flight",
    scenario(function* (world) {
      const all = ids(300)
      const other = yield* world.worker()
      const gate = makeGate()
      const holder = yield* Effect.fork(other(recording(world, () => gate.pass).batch(messages(all[200]))))
      yield* gate.reached
      const { batch, calls } = recording(world, undefined, { wait: "0 millis" })
      const exits = yield* batch([...messages(...all), {}])
      expect(tags(exits)).toEqual([...all.map((id) => (id === all[200] ? "InFlight" : "ok")), "ok"])
      expect(calls.length).toBeLessThan(20)
      yield* gate.open
      yield* Fiber.join(holder)
      expect(yield* world.entries).toEqual(["keyless", ...all])
    })
  )

  it(
    "holds up only its own keys while a large list is in flight",
    scenario(function* (world) {
      const all = ids(300)
      const other = yield* world.worker({ client: { maxConnections: 1 } })
      const gate = makeGate()
      const holder = yield* Effect.fork(recording(world, () => gate.pass).batch(messages(...all)))
      yield* gate.reached
      const impatient = recording(world, undefined, { wait: "0 millis" })
      expect(tags(yield* other(impatient.batch(messages(all[0]))))).toEqual(["InFlight"])
      expect(tags(yield* other(impatient.batch([{ id: "a" }, { id: all[1] }, {}])))).toEqual(["ok", "InFlight", "ok"])
      expect(impatient.calls.flat().sort()).toEqual(["a", "keyless"])
      const duplicates = yield* Effect.fork(other(recording(world).batch(messages(...all))))
      yield* world.waiting(3)
      yield* gate.open
      expect(tags((yield* Fiber.join(Fiber.zip(holder, duplicates))).flat())).toEqual(allOk(600))
      expect(yield* world.entries).toEqual(["a", "keyless", ...all])
    })
  )

  it.each([4, 300])("runs lapsed messages again, under their new fingerprints, in a list of %i", (size) =>
    scenario(function* (world) {
      const all = ids(size)
      const [kept, lapsed] = [all.slice(0, size / 2), all.slice(size / 2)]
      const deliver = (list: Array<string>, extra: number, retention: string) =>
        recording(world, undefined, {
          retention,
          fingerprint: ({ id }: Message) => [id, lapsed.includes(id!) && extra]
        })
          .batch(messages(...list))
          .pipe(Effect.map(tags))
      yield* deliver(kept, 1, "1 hour")
      yield* deliver(lapsed, 1, "1 millis")
      yield* world.observe("SELECT pg_sleep(0.01)")
      expect(yield* deliver(all, 2, "1 hour")).toEqual(allOk(size))
      expect(yield* deliver(all, 2, "1 hour")).toEqual(allOk(size))
      expect(yield* deliver(lapsed, 1, "1 hour")).toEqual(lapsed.map(() => "KeyReused"))
      expect(yield* world.entries).toEqual([...all, ...lapsed].sort())
    })()
  )

  it(
    "does not deadlock or double on overlapping lists in opposite orders",
    scenario(function* (world) {
      const workers = yield* Effect.replicateEffect(world.worker(), 4)
      const { batch } = recording(world)
      const rounds = ids(5, "round").map((round) => ids(100, round))
      for (const all of rounds) {
        const lists = [all, all.toReversed(), all.slice(25), all.slice(0, 75).toReversed()]
        const deliveries = lists.map((list, n) => workers[n](batch(messages(...list))))
        const exits = (yield* Effect.all(deliveries, { concurrency: "unbounded" })).flat()
        expect(tags(exits)).toEqual(allOk(350))
      }
      expect(yield* world.entries).toEqual(rounds.flat())
    })
  )

  it(
    "takes 20,000 messages on a pool of one, in order and in groups of at most 1,000",
    scenario(
      function* (world) {
        const all = ids(20_000)
        const { batch, calls } = recording(world)
        for (const exits of yield* Effect.replicateEffect(batch(all.map((id) => ({ id }))), 2))
          expect(tags(exits)).toEqual(allOk(all.length))
        expect(calls.flat()).toEqual(all)
        expect(Math.max(...calls.map((call) => call.length))).toBeLessThanOrEqual(1000)
        expect(yield* world.entries).toEqual(all)
      },
      { client: { maxConnections: 1 } }
    )
  )

  it(
    'sends each "outside" email once, though halving shows the handler a message again',
    scenario(function* (world) {
      const emails: Array<string> = []
      const email = (key: string) =>
        Effect.map(downstreamKey, (sent) => void emails.push(sent)).pipe(
          withIdempotency({ name: "email", key, transaction: "outside" })
        )
      const { batch } = recording(world, (given) =>
        Effect.zipRight(Effect.forEach(given, email), given.includes("c") ? Effect.fail("bad") : Effect.void)
      )
      expect(tags(yield* batch(messages("a", "b", "c", "d")))).toEqual(["ok", "ok", "bad", "ok"])
      expect([emails.length, new Set(emails).size]).toEqual([4, 4])
    })
  )

  it(
    "refuses downstreamKey, which would change with the list, and an enclosing transaction",
    scenario(function* (world) {
      expect(tags(yield* recording(world, () => downstreamKey).batch(messages("a", "b")))).toEqual(["defect", "defect"])
      const enclosed = nested(recording(world).batch(messages("a", "b")))
      const outcome = yield* Effect.catchAllDefect(Effect.map(enclosed, JSON.stringify), (bug) =>
        Effect.succeed(String(bug))
      )
      expect(outcome).toMatch(/does not nest/)
      expect([yield* world.entries, yield* world.markers]).toEqual([[], []])
    })
  )
})
