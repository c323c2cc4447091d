import { Deferred, Effect, Fiber } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { describe, expect, inject, it } from "vitest"
import { arrivals, backlogIs, enqueue, eventually, makeBroker, names, query, quick, refuse } from "./harness.js"
import { send, startRelay, transaction, until, withOutbox } from "./harness.js"

const url = inject("postgresUrl")

/** Runs `first` in a transaction and leaves it open. The result runs `second` and commits. */
const openTransaction = (first: Effect.Effect<unknown, unknown, unknown>, second: typeof first = Effect.void) =>
  Effect.gen(function* () {
    const [written, go] = [yield* Deferred.make<void>(), yield* Deferred.make<void>()]
    const body = Effect.all([first, Deferred.succeed(written, undefined), Deferred.await(go), second])
    const fiber = yield* Effect.fork(transaction(body))
    yield* Deferred.await(written)
    return Effect.zipRight(Deferred.succeed(go, undefined), Fiber.join(fiber))
  })

describe("transactions", () => {
  it.each([
    ["t1", "t2"],
    ["a/t1", "a/t2"]
  ])("publishes %s, which wrote first and committed after %s was relayed", (first, second) =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const broker = makeBroker()
        yield* startRelay(broker.layer)
        const commit = yield* openTransaction(enqueue(first))
        yield* send(second)
        yield* backlogIs(0)
        yield* commit
        yield* backlogIs(0)
        expect(broker.offered).toEqual([second, first])
      })
    )
  )

  it("orders a key by commit, not by insert, and keeps each transaction's messages together", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const commit = yield* openTransaction(enqueue("a/3"), enqueue("a/4", "a/5"))
        yield* send("a/1", "a/2")
        yield* commit
        const broker = makeBroker()
        yield* startRelay(broker.layer)
        yield* backlogIs(0)
        expect(broker.offered).toEqual(["a/1", "a/2", "a/3", "a/4", "a/5"])
      })
    ))

  it.each(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])(
    "under %s, neither deadlocks nor conflicts on keys enqueued in opposite orders",
    (level) =>
      withOutbox(url, () =>
        Effect.gen(function* () {
          const begin = (name: string) =>
            Effect.zipRight(query(`SET TRANSACTION ISOLATION LEVEL ${level}`), enqueue(name))
          for (let round = 0; round < 20; round++) {
            const one = yield* openTransaction(begin(`a/${round}.1`), enqueue(`b/${round}.1`))
            const two = yield* openTransaction(begin(`b/${round}.2`), enqueue(`a/${round}.2`))
            yield* Effect.all([one, two], { concurrency: 2 })
          }
          const broker = makeBroker()
          yield* startRelay(broker.layer)
          yield* backlogIs(0)
          const [a, b] = ["a", "b"].map((key) => arrivals(broker.offered, key).map((id) => id.slice(2)))
          expect(a).toHaveLength(40)
          expect(a).toEqual(b)
        })
      )
  )

  it("holds a message behind one that its snapshot could not see", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const snapshot = Effect.zipRight(query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"), enqueue("a/2"))
        const commit = yield* openTransaction(snapshot)
        const broker = makeBroker(({ id }) => (id === "a/1" ? refuse() : Effect.void))
        yield* startRelay(broker.layer, { ...quick, maxAttempts: 1 })
        yield* send("a/1")
        yield* backlogIs(0, 1)
        yield* commit
        yield* send("other")
        yield* backlogIs(1, 1)
        expect(broker.offered).toEqual(["a/1", "other"])
      })
    ))

  const keyed = ["a/1", "a/2", "a/3"]

  it.each([
    [
      "enqueued with triggers off",
      () => transaction(Effect.zipRight(query("SET LOCAL session_replication_role = replica"), enqueue(...keyed)))
    ],
    [
      "loaded from a dump of the data alone",
      (table: string) =>
        Effect.zipRight(
          send(...keyed),
          query(
            `CREATE TABLE ${table}_dump AS TABLE ${table}; TRUNCATE ${table}; INSERT INTO ${table} TABLE ${table}_dump`
          )
        )
    ]
  ])("keeps the order of messages that were %s", (_, fill) =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        yield* fill(table)
        yield* send("other")
        let broken = true
        const broker = makeBroker(({ id }) => (id === "a/1" && broken ? refuse() : Effect.void))
        yield* startRelay(broker.layer, { ...quick, maxAttempts: 1, batchSize: 1 })
        yield* until("the last is confirmed", () => broker.confirmed.includes("other"))
        yield* eventually(Effect.map(Outbox.backlog, ({ parked }) => parked === 1))
        expect(broker.offered.toSorted()).toEqual(["a/1", "other"])
        broken = false
        yield* Outbox.redrive("all")
        yield* backlogIs(0)
        expect(broker.confirmed).toEqual(["other", ...keyed])
      })
    )
  )

  it("follows the order of a row's versions, with many writers, three relays and a failing broker", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const keys = names("k", 5)
        yield* query(`CREATE TABLE ${table}_log (key text PRIMARY KEY, ids text[])`)
        let attempts = 0
        const broker = makeBroker(() => (++attempts % 7 === 0 ? Effect.fail("down") : Effect.sleep(attempts % 3)))
        for (const batchSize of [1, 7, 100]) yield* startRelay(broker.layer, { ...quick, batchSize })
        // The message is written before the row lock that decides the order.
        const write = (n: number, key = keys[n % 5], id = `${key}/${n}`) =>
          Effect.zipRight(
            enqueue(id),
            query(`INSERT INTO ${table}_log AS log VALUES ('${key}', '{${id}}')
                   ON CONFLICT (key) DO UPDATE SET ids = log.ids || excluded.ids`)
          )
        yield* Effect.forEach(Array(500).keys(), (n) => transaction(write(n)), { concurrency: 20 })
        yield* backlogIs(0)
        const log = yield* query(`SELECT * FROM ${table}_log`)
        for (const { ids, key } of log) expect(arrivals(broker.confirmed, key)).toEqual(ids)
        expect(broker.confirmed).toHaveLength(500)
      })
    ))
})

describe("an ordering key", () => {
  it("arrives in order through two relays when its first message fails once, while other keys move", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const retry = yield* Deferred.make<void>()
        const tries = () => broker.offered.filter((id) => id === "a/1").length
        const broker = makeBroker(({ id }) => (id !== "a/1" ? Effect.void : tries() === 1 ? refuse() : retry))
        yield* Effect.all([startRelay(broker.layer), startRelay(broker.layer)])
        for (const name of ["a/1", "a/2", "a/3"]) yield* send(name)
        yield* until("the retry is in flight", () => tries() === 2)
        yield* send("b/1", "b/2")
        yield* backlogIs(3)
        expect(broker.offered).toEqual(["a/1", "a/1", "b/1", "b/2"])
        yield* Deferred.succeed(retry, undefined)
        yield* backlogIs(0)
        expect(broker.confirmed).toEqual(["b/1", "b/2", "a/1", "a/2", "a/3"])
      })
    ))

  it("does not hold up its batch's other keys when it is long and slow", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const broker = makeBroker(({ orderingKey }) => Effect.sleep(orderingKey === "slow" ? 100 : 0))
        yield* send(...names("slow/", 1000), "b/1")
        yield* startRelay(broker.layer)
        yield* until("b/1", () => broker.confirmed.includes("b/1"))
        yield* send("b/2")
        yield* until("b/2", () => broker.confirmed.includes("b/2"))
        const slow = arrivals(broker.confirmed, "slow")
        expect(slow.length).toBeLessThan(1000)
        expect(slow).toEqual(names("slow/", slow.length))
      })
    ))

  it("arrives in order, once, from a backlog of more keys than the relay follows", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const keys = names("k", 120)
        const broker = makeBroker()
        yield* send(...names("", 30).flatMap((n) => keys.map((key) => `${key}/${n}`)))
        yield* startRelay(broker.layer, { ...quick, batchSize: 20 })
        yield* backlogIs(0)
        expect(broker.confirmed).toHaveLength(3600)
        for (const key of keys) expect(arrivals(broker.confirmed, key)).toEqual(names(`${key}/`, 30))
      })
    ))

  it.each(["redrive", "discard", "SQL"])("waits, shelved, behind a parked message until %s frees it", (how) =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        let broken = true
        const broker = makeBroker(({ id }) => (id === "a/0" && broken ? refuse() : Effect.void))
        const all = names("a/", 3000)
        yield* send(...all, "other")
        yield* startRelay(broker.layer, { ...quick, maxAttempts: 2, batchSize: 100 })
        yield* backlogIs(2999, 1)
        const ready = query(`SELECT FROM ${table} WHERE due_at = '-infinity'`)
        yield* eventually(Effect.map(ready, (rows) => rows.length === 1))
        expect(broker.confirmed).toEqual(["other"])
        broken = false
        if (how === "SQL") yield* query(`DELETE FROM ${table} WHERE due_at = 'infinity'`)
        else expect(yield* (how === "redrive" ? Outbox.redrive : Outbox.discard)(["a/0"])).toBe(1)
        yield* backlogIs(0)
        expect(broker.confirmed).toEqual(["other", ...all.slice(how === "redrive" ? 0 : 1)])
      })
    )
  )
})

describe("deleting by SQL behind a parked message", () => {
  it("lets no later message overtake through the gap", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        let broken = true
        const broker = makeBroker(({ id }) => (id === "a/1" && broken ? refuse() : Effect.void))
        yield* send("a/1")
        yield* Effect.scoped(Effect.zipRight(startRelay(broker.layer, { ...quick, maxAttempts: 1 }), backlogIs(0, 1)))
        yield* send("a/2", "a/3", "other/1")
        yield* query(`DELETE FROM ${table} WHERE head ->> 'id' = 'a/2'`)
        yield* startRelay(broker.layer)
        yield* until("the last is confirmed", () => broker.confirmed.includes("other/1"))
        broken = false
        yield* Outbox.redrive("all")
        yield* backlogIs(0)
        expect(arrivals(broker.confirmed, "a")).toEqual(["a/1", "a/3"])
      })
    ))

  it("strands nothing when the key's last message is the one deleted", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker(({ id }) => (id === "a/0" ? refuse() : Effect.void))
        yield* send(...names("a/", 5))
        const shelved = Effect.map(query(`SELECT FROM ${table} WHERE due_at IS NULL`), (rows) => rows.length === 3)
        yield* Effect.scoped(
          Effect.zipRight(startRelay(broker.layer, { ...quick, maxAttempts: 1 }), eventually(shelved))
        )
        yield* query(`DELETE FROM ${table} WHERE head ->> 'id' = 'a/4'`)
        yield* Outbox.discard("all")
        yield* startRelay(broker.layer)
        yield* until("the rest is confirmed", () => broker.confirmed.length === 3)
        expect(broker.confirmed).toEqual(["a/1", "a/2", "a/3"])
      })
    ))
})
