import { PgClient } from "@effect/sql-pg"
import { Effect, Exit, Fiber, Layer, Schema, Stream } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import * as Outbox from "effect-idempotency/outbox"
import { describe, expect, it } from "vitest"
import { entries as ways } from "./contract.js"
import { Declined, ids, makeGate, messages, nested, query, tags, type World } from "./harness.js"
import { scenario } from "./scenario.js"

type Step = Effect.Effect<unknown, unknown, unknown>

const inOrder = (...steps: Array<Step>) => Effect.all(steps, { discard: true })
const atOnce = (...steps: Array<Step>) => Effect.all(steps, { concurrency: "unbounded", discard: true })
const undone = (...steps: Array<Step>) => Effect.ignore(nested(inOrder(...steps, Effect.fail("no"))))

/** Sends `outsider` from a sibling fiber while a savepoint is open, and then rolls that savepoint back. */
const duringRollback = ({ write }: World, outsider: Step) => {
  const gate = makeGate()
  return atOnce(
    undone(write("undone"), gate.pass, write("undone later"), write("undone last")),
    inOrder(gate.reached, atOnce(outsider, gate.open))
  )
}

/** A savepoint that cannot end until `outsider` has run in a sibling fiber. */
const awaiting = ({ write }: World, outsider: Step, ending: Step) => {
  const gate = makeGate()
  return atOnce(
    Effect.ignore(nested(inOrder(write("inside"), gate.pass, ending))),
    inOrder(gate.reached, outsider, gate.open)
  )
}

describe("concurrent savepoints", () => {
  it.each([
    ["fails", Effect.fail("no")],
    ["breaks its SQL", query("SELECT 1 / 0")]
  ])("keep the other messages' writes, in one transaction, when one %s", (_, fault) =>
    scenario(function* ({ entries, name, write }) {
      let calls = 0
      const each = ({ id }: { id: string }) =>
        Effect.ignore(nested(inOrder(write(id), id === "bad" ? fault : Effect.void)))
      const batch = Inbox.batch((unseen: ReadonlyArray<{ id: string }>) => (calls++, atOnce(...unseen.map(each))), {
        name
      })
      expect(tags(yield* batch(messages("a", "bad", "c")))).toEqual(["ok", "ok", "ok"])
      expect([yield* entries, calls]).toEqual([["a", "c"], 1])
    })()
  )

  it.each(Object.entries(ways))("undo only their own writes at every depth, through %s", (_, guard) =>
    scenario(function* ({ entries, name, write }) {
      // Each savepoint has three concurrent ones inside it, of which the second fails.
      const tree = (path: string): Step => {
        const children = path.length < 3 ? ["a", "x", "b"].map((step) => tree(path + step)) : []
        const body = atOnce(...children, write(path))
        return path.endsWith("x") ? undone(body) : nested(body)
      }
      yield* guard("k", Effect.withTracerEnabled(atOnce(tree("a"), tree("x")), false), { name })
      expect(yield* entries).toEqual(["a", "aa", "aaa", "aab", "ab", "aba", "abb"])
    })()
  )

  it(
    "keep a sibling's plain statement, and a streamed one",
    scenario(function* (world) {
      const sql = yield* PgClient.PgClient
      const streamed = sql.unsafe(`INSERT INTO ${world.ledger} VALUES ('streamed') RETURNING entry`).stream
      const copy = Stream.runForEach(streamed, () => world.write("while streaming"))
      yield* ways.inbox("k", inOrder(duringRollback(world, world.write("plain")), duringRollback(world, copy)), {
        name: world.name
      })
      expect(yield* world.entries).toEqual(["plain", "streamed", "while streaming"])
    })
  )

  it(
    "keep a sibling's outbox message",
    scenario(function* (world) {
      const outbox = yield* Layer.build(Outbox.layer({ source: "shop", table: `${world.name}_out` }))
      const enqueue = Effect.provide(Outbox.enqueue(Schema.String, { topic: "t", payload: "kept" }), outbox)
      yield* ways.inbox("k", inOrder(enqueue, duringRollback(world, enqueue)), { name: world.name })
      expect(yield* world.observe(`SELECT FROM ${world.name}_out`)).toHaveLength(2)
    })
  )

  it(
    "let a sibling go on when one succeeds, though its fiber sends nothing more",
    scenario(function* ({ entries, name, write }) {
      const gate = makeGate()
      const handler = atOnce(inOrder(nested(write("a")), gate.pass), inOrder(undone(write("undone")), gate.open))
      yield* ways.inbox("k", handler, { name })
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "never send a statement that was interrupted while it waited",
    scenario(function* ({ entries, name, write }) {
      const gate = makeGate()
      const impatient = Effect.flatMap(Effect.fork(write("interrupted")), (fiber) =>
        inOrder(Effect.yieldNow(), Fiber.interrupt(fiber))
      )
      const handler = atOnce(nested(inOrder(write("a"), gate.pass)), inOrder(gate.reached, impatient, gate.open))
      yield* ways.inbox("k", inOrder(handler, write("b")), { name })
      expect(yield* entries).toEqual(["a", "b"])
    })
  )

  it(
    "all end when their handler is interrupted",
    scenario(function* ({ entries, name, write }) {
      const gate = makeGate()
      const handler = atOnce(...ids(20).map((id) => nested(inOrder(write(id), gate.pass))))
      const running = yield* Effect.fork(ways.inbox("k", handler, { name, grace: "0 millis" }))
      yield* gate.reached
      expect(Exit.isInterrupted(yield* Fiber.interrupt(running))).toBe(true)
      yield* ways.inbox("k", write("retry"), { name })
      expect(yield* entries).toEqual(["retry"])
    })
  )
})

describe("a savepoint that waits for a statement from outside it", () => {
  it(
    "does not deadlock, and commits if it succeeds",
    scenario(function* (world) {
      const outsider = inOrder(world.write("outside"), undone(world.write("undone")))
      yield* ways.inbox("k", awaiting(world, outsider, world.write("later")), { name: world.name })
      expect(yield* world.entries).toEqual(["inside", "later", "outside"])
    })
  )

  it.each([
    ["returns", Effect.void, "StorageError"],
    ["ends in a final error", new Declined({ reason: "no" }), "StorageError"],
    ["sends more SQL", query("SELECT"), "SqlError"]
  ])("fails the transaction by name if it rolls back and the handler %s", (_, then, tag) =>
    scenario(function* (world) {
      const handler = inOrder(awaiting(world, nested(world.write("outside")), Effect.fail("no")), then)
      const error = yield* Effect.flip(ways.inbox("k", handler, { name: world.name, failure: Declined }))
      expect(error).toMatchObject({ _tag: tag, message: expect.stringMatching(/from outside its savepoint/) })
      expect([yield* world.entries, yield* world.markers]).toEqual([[], []])
    })()
  )
})

describe("savepoints in sequence", () => {
  it(
    "raise no alarm, with concurrency inside each",
    scenario(function* ({ entries, name, write }) {
      const handler = inOrder(
        nested(atOnce(write("a"), write("b"))),
        write("c"),
        undone(
          atOnce(write("undone"), nested(write("undone deeper")), Effect.flatMap(Effect.fork(write("x")), Fiber.join))
        ),
        nested(write("d"))
      )
      yield* ways.inbox("k", handler, { name })
      expect(yield* entries).toEqual(["a", "b", "c", "d"])
    })
  )

  it(
    "do not roll back to an earlier one of the same name when one cannot open",
    scenario(function* ({ entries, markers, name, write }) {
      const handler = inOrder(
        nested(write("a")),
        Effect.ignore(query("SELECT 1 / 0")),
        Effect.ignore(nested(write("b")))
      )
      const error = yield* Effect.flip(ways.inbox("k", handler, { name }))
      expect(error).toMatchObject({ _tag: "StorageError", operation: "commit" })
      expect([yield* entries, yield* markers]).toEqual([[], []])
    })
  )
})
