import { Effect, Exit, Fiber, Schema } from "effect"
import { claim, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as Inbox from "effect-idempotency/inbox"
import { transaction } from "effect-idempotency/postgres"
import * as QueueTier from "effect-idempotency/queue"
import { expect, it } from "vitest"
import { Declined, defectOf, makeGate, nested, query, type Scenario } from "./harness.js"

type Handler = Effect.Effect<unknown, unknown, unknown>
type Options = Record<string, unknown> & { readonly name: string; readonly input?: unknown }

/** One way into the guard's own transaction. */
export type Entry = (key: string | undefined, handler: Handler, options: Options) => Handler

const ofMessage = (options: Options) => ({ ...options, fingerprint: () => options.input })

export const entries = {
  withIdempotency: (key, handler, options) =>
    withIdempotency(handler, { ...options, key, fingerprint: options.input, transaction }),
  claim: (key, handler, options) =>
    Effect.gen(function* () {
      const claimed = yield* claim({ ...options, key, fingerprint: options.input, transaction })
      if (claimed._tag === "Replayed") return claimed.value
      return yield* handler.pipe(
        Effect.tapErrorTag("Declined", (error) => claimed.confirmFailure(error)),
        Effect.tap((value) => claimed.confirm(value))
      )
    }).pipe(Effect.scoped),
  queue: (id, handler, options) =>
    QueueTier.withIdempotency(() => handler, { ...ofMessage(options), subscriber: options.name, transaction })({ id }),
  event: (id, handler, options) =>
    EventTier.withIdempotency(() => handler, { ...ofMessage(options), transaction })({ id }),
  command: (idempotencyKey, handler, options) =>
    CommandTier.withIdempotency(() => handler, { ...options, principal: () => "ann", transaction })({
      idempotencyKey,
      input: options.input
    }),
  inbox: (id, handler, options) => Inbox.withIdempotency(() => handler, ofMessage(options))({ id })
} satisfies Record<string, Entry>

export const awkwardTexts = [
  "it's",
  "''",
  'say "hi"',
  "back\\slash",
  "ends\\",
  "\\'; DROP TABLE x; --",
  '\\","',
  "{a,b}",
  "NULL",
  "$1 $$ $&",
  "a|p|b|",
  " spaced \n\t",
  "\\u0000 \\x00",
  "注文🙂"
]

const Receipt = Schema.Struct({ note: Schema.String, at: Schema.Date, cents: Schema.BigInt })
const receipt = { note: 'it\'s \\ "paid" | \0', at: new Date(5), cents: 2n ** 70n }
const mustNotRun = Effect.dieMessage("the handler ran")

/** What holds for the guard's own transaction, however it is entered and however Postgres is reached. */
export const transactionContract = (scenario: Scenario, guard: Entry) => {
  it(
    "commits marker, result and writes together, and replays the result to another worker",
    scenario(function* ({ entries, markers, name, observe, worker, write }) {
      const options = { name, success: Receipt }
      const gate = makeGate()
      const first = yield* Effect.fork(
        guard("k", write("a").pipe(Effect.zipRight(gate.pass), Effect.as(receipt)), options)
      )
      yield* gate.reached
      expect([yield* entries, yield* markers]).toEqual([[], []])
      yield* gate.open
      expect(yield* Fiber.join(first)).toEqual(receipt)
      const writers = yield* observe(`SELECT xmin::text FROM ${name} UNION ALL SELECT xmin::text FROM ${name}_ledger`)
      expect(writers).toEqual([writers[0], writers[0]])
      const other = yield* worker()
      expect(yield* other(guard("k", mustNotRun, options))).toEqual(receipt)
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "undoes marker and writes after a failure or a defect, whose cause comes out unchanged",
    scenario(function* ({ entries, markers, name, write }) {
      for (const ending of [Exit.fail("busy"), Exit.die("bug")]) {
        const exit = yield* Effect.exit(guard("k", Effect.zipRight(write("a"), ending), { name, failure: Declined }))
        expect(exit).toEqual(ending)
        expect([yield* entries, yield* markers]).toEqual([[], []])
      }
      yield* guard("k", write("b"), { name })
      yield* guard("k", write("c"), { name })
      expect(yield* entries).toEqual(["b"])
    })
  )

  it(
    "undoes the writes of a final error and commits its marker, even after an SQL error",
    scenario(function* ({ entries, markers, name, write }) {
      const declined = new Declined({ reason: "it's \\ empty" })
      const options = { name, failure: Declined }
      const endings = { plain: Effect.fail(declined), sql: Effect.mapError(query("SELECT 1 / 0"), () => declined) }
      for (const [key, ending] of Object.entries(endings)) {
        expect(yield* Effect.flip(guard(key, Effect.zipRight(write(key), ending), options))).toEqual(declined)
        expect(yield* Effect.flip(guard(key, mustNotRun, options))).toMatchObject({
          _tag: "Declined",
          reason: declined.reason
        })
      }
      expect(yield* entries).toEqual([])
      expect(yield* markers).toHaveLength(2)
    })
  )

  it(
    "fails when the handler runs bad SQL, catches the error and returns",
    scenario(function* ({ entries, markers, name, write }) {
      const swallow = Effect.zipRight(write("a"), Effect.ignore(query("SELECT 1 / 0")))
      for (const call of [
        guard("k", swallow, { name }),
        guard("k", swallow, { name, failure: Declined }),
        guard("k", Effect.as(swallow, receipt), { name, success: Receipt }),
        guard(undefined, swallow, { name })
      ]) {
        const error = yield* Effect.flip(call)
        expect(error).toMatchObject({ _tag: "StorageError", operation: "commit", handlerRan: true, next: "retry" })
        expect(error.message).toMatch(/abort/)
      }
      expect([yield* entries, yield* markers]).toEqual([[], []])
      yield* guard("k", write("b"), { name })
      expect(yield* entries).toEqual(["b"])
    })
  )

  it(
    "fails when a deferred constraint refuses the commit",
    scenario(function* ({ entries, ledger, markers, name, observe, write }) {
      yield* observe(`ALTER TABLE ${ledger} ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED`)
      const error = yield* Effect.flip(guard("k", write("a", "a"), { name }))
      expect(error).toMatchObject({ _tag: "StorageError", operation: "commit", handlerRan: true })
      expect(error.message).toMatch(/unique constraint/)
      expect([yield* entries, yield* markers]).toEqual([[], []])
      yield* guard("k", write("a"), { name })
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "holds a duplicate back until the first run has committed, and blocks no other key",
    scenario(function* ({ entries, name, waiting, worker, write }) {
      const other = yield* worker({ client: { maxConnections: 1 } })
      const gate = makeGate()
      const first = yield* Effect.fork(guard("k", Effect.zipRight(write("first"), gate.pass), { name }))
      yield* gate.reached
      const impatient = yield* Effect.flip(other(guard("k", mustNotRun, { name, wait: "0 millis" })))
      expect(impatient).toMatchObject({ _tag: "InFlight", handlerRan: false })
      const duplicates = yield* Effect.forkAll([
        guard("k", mustNotRun, { name }),
        other(guard("k", mustNotRun, { name }))
      ])
      yield* waiting(3)
      // The other worker's only connection is free, though its duplicate is waiting.
      yield* other(guard("j", write("another key"), { name }))
      expect(yield* entries).toEqual(["another key"])
      yield* gate.open
      yield* Fiber.join(Fiber.zip(first, duplicates))
      expect(yield* entries).toEqual(["another key", "first"])
    })
  )

  it(
    "lets one waiting duplicate run when the first run fails",
    scenario(function* ({ entries, name, waiting, worker, write }) {
      const other = yield* worker()
      const gate = makeGate()
      const failing = Effect.all([write("first"), gate.pass, Effect.fail("busy")])
      const first = yield* Effect.fork(Effect.flip(guard("k", failing, { name })))
      yield* gate.reached
      const duplicate = guard("k", write("retry"), { name })
      const duplicates = yield* Effect.forkAll([duplicate, duplicate, other(duplicate), other(duplicate)])
      yield* waiting(4)
      yield* gate.open
      expect(yield* Fiber.join(first)).toBe("busy")
      yield* Fiber.join(duplicates)
      expect(yield* entries).toEqual(["retry"])
    })
  )

  it(
    "refuses one key with another input, once the first run has committed",
    scenario(function* ({ entries, name, waiting, worker, write }) {
      const other = yield* worker()
      const gate = makeGate()
      const first = yield* Effect.fork(guard("k", Effect.zipRight(write("10"), gate.pass), { name, input: 10 }))
      yield* gate.reached
      const reuse = Effect.flip(other(guard("k", mustNotRun, { name, input: 20 })))
      const during = yield* Effect.fork(reuse)
      yield* waiting(1)
      yield* gate.open
      yield* Fiber.join(first)
      expect([yield* Fiber.join(during), yield* reuse]).toMatchObject([{ _tag: "KeyReused" }, { _tag: "KeyReused" }])
      yield* guard("k", mustNotRun, { name, input: 10 })
      expect(yield* entries).toEqual(["10"])
    })
  )

  it(
    "runs keyless calls every time, each in a transaction, and stores nothing",
    scenario(function* ({ entries, markers, name, write }) {
      yield* Effect.replicateEffect(guard(undefined, write("a"), { name }), 2)
      for (const error of ["busy", new Declined({ reason: "no" })]) {
        const failing = Effect.zipRight(write("b"), Effect.fail(error))
        expect(yield* Effect.flip(guard(undefined, failing, { name, failure: Declined }))).toEqual(error)
      }
      expect([yield* entries, yield* markers]).toEqual([["a", "a"], []])
    })
  )

  it(
    "takes the handler's sql.withTransaction as a savepoint",
    scenario(function* ({ entries, name, write }) {
      const handler = Effect.all(
        [
          nested(Effect.zipRight(write("kept"), nested(write("kept deeper")))),
          Effect.flip(nested(Effect.zipRight(write("undone"), query("SELECT 1 / 0")))),
          write("last")
        ],
        { discard: true }
      )
      yield* Effect.flip(guard("k", Effect.zipRight(handler, Effect.fail("busy")), { name }))
      const declined = Effect.zipRight(handler, new Declined({ reason: "no" }))
      yield* Effect.flip(guard("final", declined, { name, failure: Declined }))
      expect(yield* entries).toEqual([])
      yield* guard("k", handler, { name })
      expect(yield* entries).toEqual(["kept", "kept deeper", "last"])
    })
  )

  it(
    "does not nest in another transaction, and leaves its caller outside its own",
    scenario(function* ({ entries, markers, name, write }) {
      expect(yield* defectOf(nested(guard("k", write("a"), { name })))).toMatch(/does not nest/)
      expect(yield* defectOf(guard("k", guard("j", write("a"), { name }), { name }))).toMatch(/does not nest/)
      expect([yield* entries, yield* markers]).toEqual([[], []])
      yield* guard("k", write("b"), { name })
      yield* Effect.flip(nested(Effect.zipRight(write("undone"), Effect.fail("busy"))))
      yield* write("c")
      expect(yield* entries).toEqual(["b", "c"])
    })
  )

  it(
    "keeps quotes, backslashes and other awkward text apart as keys",
    scenario(
      function* ({ entries, name, write }) {
        for (const key of [...awkwardTexts, ...awkwardTexts]) yield* guard(key, write(key), { name })
        expect((yield* entries).sort()).toEqual([...awkwardTexts].sort())
      },
      { holder: awkwardTexts.join("") }
    )
  )
}
