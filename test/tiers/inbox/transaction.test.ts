import { Effect, Fiber, Option, Schema, String } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as EventTier from "effect-idempotency/event"
import * as Inbox from "effect-idempotency/inbox"
import { transaction } from "effect-idempotency/postgres"
import * as QueueTier from "effect-idempotency/queue"
import { describe, expect, it } from "vitest"
import { awkwardTexts, entries as ways, transactionContract } from "./contract.js"
import { eventually, ids, makeGate, messages, query, scenarioOn, tags } from "./harness.js"
import { scenario, sharedUrl, urlWith } from "./scenario.js"

describe.each(Object.entries(ways))("%s in its own transaction", (_, entry) => transactionContract(scenario, entry))

describe("with name transforms on the client", () => {
  const client = { transformQueryNames: String.toUpperCase, transformResultNames: String.toUpperCase }
  transactionContract(scenarioOn(sharedUrl, { client }), ways.inbox)
})

describe("the inbox", () => {
  it(
    "tells names and sources apart, and keyOf finds the record",
    scenario(function* ({ entries, markers, write }) {
      const inbox = (name: string) =>
        Inbox.withIdempotency((message: { id: string; source?: string }) => write(`${name} ${message.source}`), {
          name
        })
      const deliveries = [{ id: "1" }, { id: "1", source: "eu" }, { id: "1", source: "us" }]
      for (const name of ["bill", "ship", "bill"]) yield* Effect.forEach(deliveries, inbox(name))
      expect(yield* entries).toEqual(["bill eu", "bill undefined", "bill us", "ship eu", "ship undefined", "ship us"])
      const key = inbox("bill").keyOf({ id: "1", source: "eu" })
      expect(key).toBe("idempotency:inbox:bill:eu:1")
      expect(yield* markers).toContain(key)
      expect(Option.getOrThrow(yield* Storage.inspect(key)).state).toBe("processed")
    })
  )

  it(
    "runs one key once, sent 100 times at once to four workers",
    scenario(function* ({ entries, name, worker, write }) {
      const workers = yield* Effect.replicateEffect(worker(), 4)
      const inbox = Inbox.withIdempotency(() => write("a"), { name })
      yield* Effect.forEach(ids(100), (_, n) => workers[n % 4](inbox({ id: "k" })), { concurrency: "unbounded" })
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "shows an open transaction as in flight, will not forget it, and runs a forgotten key again",
    scenario(function* ({ entries, name, worker, write }) {
      const operator = yield* worker()
      const gate = makeGate()
      const inbox = Inbox.withIdempotency(() => Effect.zipRight(write("a"), gate.pass), { name })
      const key = inbox.keyOf({ id: "k" })
      const first = yield* Effect.fork(inbox({ id: "k" }))
      yield* gate.reached
      expect(Option.getOrThrow(yield* operator(Storage.inspect(key))).state).toBe("inFlight")
      expect((yield* Effect.flip(operator(Storage.forget(key, { force: true }))))._tag).toBe("InFlight")
      yield* gate.open
      yield* Fiber.join(first)
      expect(yield* operator(Storage.forget(key))).toBe(true)
      yield* inbox({ id: "k" })
      expect(yield* entries).toEqual(["a", "a"])
    })
  )

  it(
    "keeps its key past claimTtl, and counts retention from the end of the run",
    scenario(function* ({ entries, name, observe, worker, write }) {
      const other = yield* worker()
      const gate = makeGate()
      const options = { name, claimTtl: "1 millis", retention: "1 hour" } as const
      const first = yield* Effect.fork(ways.inbox("k", Effect.zipRight(write("a"), gate.pass), options))
      yield* gate.reached
      const [{ during }] = yield* observe("SELECT pg_sleep(0.05), clock_timestamp()::text AS during")
      const rival = other(ways.inbox("k", write("b"), { ...options, wait: "20 millis" }))
      expect((yield* Effect.flip(rival))._tag).toBe("InFlight")
      yield* gate.open
      yield* Fiber.join(first)
      yield* rival
      expect(yield* entries).toEqual(["a"])
      const kept = yield* observe(`SELECT expires_at >= $1::timestamptz + '1 hour' AS long FROM ${name}`, during)
      expect(kept).toEqual([{ long: true }])
    })
  )

  it(
    "runs a key once more when its retention has lapsed, though 20 copies race for it",
    scenario(function* ({ entries, name, worker, write }) {
      const workers = yield* Effect.replicateEffect(worker(), 2)
      const brief = Inbox.withIdempotency(() => write("a"), { name, retention: "1 millis" })
      yield* brief({ id: "k" })
      yield* eventually(Effect.map(Storage.inspect(brief.keyOf({ id: "k" })), Option.isNone))
      const again = ways.inbox("k", write("b"), { name })
      yield* Effect.forEach(ids(20), (_, n) => workers[n % 2](again), { concurrency: "unbounded" })
      expect(yield* entries).toEqual(["a", "b"])
    })
  )

  it(
    "commits the writes of a result too large to store, and never runs again",
    scenario(function* ({ entries, name, write }) {
      const call = ways.inbox("k", Effect.as(write("a"), "long"), { name, success: Schema.String, maxResultBytes: 2 })
      expect(yield* call).toBe("long")
      expect((yield* Effect.flip(call))._tag).toBe("ResultUnavailable")
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "refuses a bad key, and takes the longest good one",
    scenario(function* ({ entries, name, write }) {
      const exits = yield* Effect.forEach(["", "a\0", "\ud800", "x".repeat(1025), ":".repeat(1024)], (id) =>
        Effect.exit(ways.inbox(id, write("a"), { name }))
      )
      expect(tags(exits)).toEqual(["InvalidKey", "InvalidKey", "InvalidKey", "InvalidKey", "ok"])
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "stores awkward keys as they are, whatever standard_conforming_strings says",
    scenario(function* ({ markers, name, worker }) {
      const legacy = yield* worker({}, urlWith("standard_conforming_strings=off"))
      const inbox = Inbox.withIdempotency(() => Effect.void, { name })
      yield* legacy(Effect.forEach(messages(...awkwardTexts), inbox))
      expect((yield* markers).sort()).toEqual(
        messages(...awkwardTexts)
          .map(inbox.keyOf)
          .sort()
      )
    })
  )

  it(
    "commits after the handler has taken another role, which needs rights only to store a result",
    scenario(function* ({ entries, ledger, name, observe, write }) {
      yield* observe(`CREATE ROLE ${name}; GRANT INSERT ON ${ledger} TO ${name}`)
      const handler = Effect.zipRight(query(`SET LOCAL ROLE ${name}`), write("a"))
      const withResult = ways.inbox("result", Effect.as(handler, 7), { name, success: Schema.Number })
      yield* Effect.replicateEffect(ways.inbox("void", handler, { name }), 2)
      expect((yield* Effect.flip(withResult)).message).toMatch(/permission denied/)
      yield* observe(`GRANT SELECT, INSERT, UPDATE ON ${name} TO ${name}`)
      expect(yield* Effect.replicateEffect(withResult, 2)).toEqual([7, 7])
      expect(yield* entries).toEqual(["a", "a"])
    })
  )

  it(
    "commits after the handler has moved its search_path to a tenant's schema",
    scenario(function* ({ entries, name, observe, write }) {
      yield* observe(`CREATE SCHEMA ${name}`)
      const handler = Effect.zipRight(query(`SET LOCAL search_path TO ${name}`), write("a"))
      const withResult = ways.inbox("result", Effect.as(handler, 7), { name, success: Schema.Number })
      yield* Effect.replicateEffect(ways.inbox("void", handler, { name }), 2)
      expect(yield* Effect.replicateEffect(withResult, 2)).toEqual([7, 7])
      expect(yield* entries).toEqual(["a", "a"])
    })
  )
})

describe("several handlers or messages", () => {
  it(
    "EventTier.dispatch gives each handler a transaction, so a retry runs only the one that failed",
    scenario(function* ({ entries, write }) {
      let isUp = false
      const dispatch = EventTier.dispatch(
        {
          points: (_message: { id: string }) => write("points"),
          ledger: (_message: { id: string }) =>
            Effect.zipRight(write("ledger"), isUp ? Effect.void : Effect.fail("down"))
        },
        { transaction }
      )
      expect(yield* Effect.flip(dispatch({ id: "k" }))).toBe("down")
      expect(yield* entries).toEqual(["points"])
      isUp = true
      yield* Effect.replicateEffect(dispatch({ id: "k" }), 2)
      expect(yield* entries).toEqual(["ledger", "points"])
    })
  )

  it(
    "QueueTier.batch gives each message a transaction, on a pool smaller than the list",
    scenario(function* ({ entries, name, write }) {
      const all = ids(30)
      const batch = QueueTier.batch(
        ({ id }: { id: string }) => Effect.zipRight(write(id), id === all[0] ? Effect.fail("bad") : Effect.void),
        { subscriber: name, transaction }
      )
      const exits = yield* batch(messages(...all, all[1]))
      expect(tags(exits)).toEqual(["bad", ...all.map(() => "ok")])
      expect(yield* entries).toEqual(all.slice(1))
    })
  )
})

it.each(["COMMIT", " commit work;", "END", "ROLLBACK", "abort", "BEGIN; SELECT 1; COMMIT;\n"])(
  "a handler's own %j is refused, so that the marker never parts from the writes",
  (statement) =>
    scenario(function* ({ entries, markers, name, write }) {
      const deliver = (handler: Effect.Effect<unknown, unknown, unknown>) =>
        withIdempotency(Effect.asVoid(handler), { name, key: "k", transaction })
      const error = yield* Effect.flip(deliver(Effect.zipRight(write("a"), Effect.ignore(query(statement)))))
      expect(error).toMatchObject({ operation: "commit", detail: expect.stringContaining("sent COMMIT or ROLLBACK") })
      expect([yield* entries, yield* markers]).toEqual([[], []])

      const undone = [query("SAVEPOINT mine"), write("b"), query("ROLLBACK TRANSACTION TO mine")]
      yield* deliver(Effect.all([...undone, write("c; commit")]))
      expect(yield* entries).toEqual(["c; commit"])
    })()
)
