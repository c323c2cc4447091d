import { SqlClient } from "@effect/sql"
import {
  Cause,
  Deferred,
  Duration,
  Effect,
  Exit,
  Fiber,
  Layer,
  Logger,
  LogLevel,
  Metric,
  Option,
  Schema,
  Scope
} from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { describe, expect, inject, it } from "vitest"
import { backlogIs, enqueue, eventually, makeBroker, names, query, quick, refuse } from "./harness.js"
import { send, startRelay, transaction, until, withOutbox } from "./harness.js"

const url = inject("postgresUrl")
const count = (ids: ReadonlyArray<string>, id: string) => ids.filter((each) => each === id).length
const batchPublisher = (publish: (messages: ReadonlyArray<Outbox.Encoded>) => Effect.Effect<unknown, unknown>) =>
  Layer.succeed(Outbox.Publisher, { publish } as Outbox.Publisher["Type"])
const confirmAll = (messages: ReadonlyArray<unknown>) => Effect.succeed(messages.map(() => "confirmed"))

describe("failures", () => {
  it("lets 100 good messages past an unsendable one, which backs off, is parked and can be redriven", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const times: Array<number> = []
        const broker = makeBroker(({ id }) =>
          id === "bad" && times.push(performance.now()) <= 4 ? refuse("too 'large' \0 \ud800") : Effect.void
        )
        yield* send("bad", ...names("m", 100))
        yield* startRelay(broker.layer, { pollInterval: "10 millis", minBackoff: "50 millis", maxAttempts: 4 })
        yield* backlogIs(0, 1)
        expect(broker.confirmed).toEqual(names("m", 100))
        expect(times).toHaveLength(4)
        for (const n of [1, 2, 3]) expect(times[n] - times[n - 1]).toBeGreaterThanOrEqual(25 * 2 ** n)
        const [parked] = yield* Outbox.listParked()
        expect(parked).toMatchObject({ id: "bad", topic: "t", attempts: 4, error: "too 'large' \uFFFD \uFFFD" })
        expect(JSON.parse(parked.body).payload).toBe("bad")
        expect(Math.abs(Date.now() - parked.enqueuedAt.getTime())).toBeLessThan(120_000)
        expect(yield* Outbox.redrive("all")).toBe(1)
        yield* backlogIs(0)
        expect(broker.confirmed.at(-1)).toBe("bad")
      })
    ))

  const linkCut = new Outbox.Unavailable({ message: "link cut" })
  it.each([
    ["a whole call is", () => Effect.fail(linkCut)],
    ["an outcome is", () => Effect.succeed([linkCut])]
  ])("warns with the reason when %s Unavailable", (_, outage) =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const lines: Array<string> = []
        const logger = Logger.make(({ cause, logLevel, message }) => {
          lines.push(`${logLevel.label} ${message}: ${Cause.pretty(cause)}`)
        })
        yield* send("x")
        yield* startRelay(batchPublisher(outage)).pipe(
          Effect.provide(Logger.replace(Logger.defaultLogger, logger)),
          Logger.withMinimumLogLevel(LogLevel.Info)
        )
        yield* until("two warnings", () => lines.length >= 2)
        for (const line of lines) expect(line).toMatch(/^WARN .*could not publish 1 message.*Unavailable: link cut/)
      })
    )
  )

  it.each<[string, () => Effect.Effect<unknown, unknown>]>([
    ["is unavailable", () => Effect.fail(new Outbox.Unavailable({ message: "link cut" }))],
    ["dies", () => Effect.die("bug")],
    ["throws", () => JSON.parse("{")],
    ["interrupts itself", () => Effect.interrupt],
    ["hangs", () => Effect.never],
    ["hangs and ignores interruption", () => Effect.uninterruptible(Effect.never)],
    ["gives too few outcomes", () => Effect.succeed([])],
    ["gives no outcomes", () => Effect.void]
  ])("marks nothing sent and parks nothing while the publisher %s", (_, outage) =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        let down = true
        const sent = new Set<string>()
        const publisher = batchPublisher((messages) => {
          if (down) return outage()
          for (const { id } of messages) sent.add(id)
          return confirmAll(messages)
        })
        yield* send("x", "a/1", "a/2")
        yield* startRelay(publisher, { ...quick, maxAttempts: 1, publishTimeout: "50 millis" })
        yield* eventually(Effect.map(query(`SELECT FROM ${table} WHERE failures >= 3`), (rows) => rows.length === 2))
        expect(yield* Outbox.backlog).toMatchObject({ size: 3, parked: 0 })
        down = false
        yield* backlogIs(0)
        expect([...sent].toSorted()).toEqual(["a/1", "a/2", "x"])
      })
    )
  )

  it("keeps just the unconfirmed rows when the link is cut mid-batch or a route is unbound", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const cut = new Outbox.Unavailable({ message: "link cut" })
        const outcomes = { sent: "confirmed", cut, unbound: new Outbox.Unsendable({ message: "no route" }) }
        yield* send("sent", "cut", "unbound")
        const publisher = batchPublisher((messages) => Effect.succeed(messages.map(({ id }) => outcomes[id])))
        yield* startRelay(publisher, { ...quick, maxAttempts: 2 })
        yield* backlogIs(1, 1)
        expect(yield* query(`SELECT head ->> 'id' AS id, refusals, last_error FROM ${table} ORDER BY seq`)).toEqual([
          { id: "cut", refusals: 0, last_error: "link cut" },
          { id: "unbound", refusals: 2, last_error: "no route" }
        ])
      })
    ))

  it("frees the batch-mates of a message that makes every call hang", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        yield* send("hangs", ...names("m", 50))
        const publisher = batchPublisher((messages) =>
          messages.some(({ id }) => id === "hangs") ? Effect.never : confirmAll(messages)
        )
        yield* startRelay(publisher, { ...quick, publishTimeout: "100 millis" })
        yield* backlogIs(1)
        expect(yield* query(`SELECT head ->> 'id' AS id FROM ${table}`)).toEqual([{ id: "hangs" }])
      })
    ))

  it("holds no connection while publishes hang, and sends other messages meanwhile", () =>
    withOutbox(
      url,
      () =>
        Effect.gen(function* () {
          const broker = makeBroker(({ id }) => (id === "good" ? Effect.void : Effect.never))
          yield* startRelay(broker.layer, { publishTimeout: "1 hour", grace: "0 millis" })
          for (const name of [...names("hangs", 8), "good"]) {
            yield* send(name)
            yield* until(name, () => broker.offered.includes(name))
          }
          yield* backlogIs(8)
          expect(broker.confirmed).toEqual(["good"])
        }),
      { client: { maxConnections: 1 } }
    ))
})

describe("relays", () => {
  it("share a backlog and send nothing twice", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const all = names("", 3000).map((n) => [`m${n}`, `k${n}/0`, `k${Number(n) % 10}/${n}`][Number(n) % 3])
        const full = yield* Deferred.make<void>()
        const brokers = [0, 1, 2].map(() => makeBroker(() => full))
        yield* send(...all)
        for (const { layer } of brokers) yield* startRelay(layer, { ...quick, batchSize: 50, claimTtl: "1 minute" })
        yield* until("each has work", () => brokers.every(({ offered }) => offered.length > 0))
        for (const { offered } of brokers) expect(offered.length).toBeLessThanOrEqual(200)
        yield* Deferred.succeed(full, undefined)
        yield* backlogIs(0)
        expect(brokers.flatMap(({ offered }) => offered).toSorted()).toEqual(all.toSorted())
      })
    ))

  it("renew the claim of a slow publish", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const broker = makeBroker(() => Effect.sleep("7 seconds"))
        yield* send("slow")
        yield* Effect.replicateEffect(startRelay(broker.layer, { ...quick, claimTtl: "3 seconds" }), 2)
        yield* backlogIs(0)
        expect(broker.offered).toEqual(["slow"])
      })
    ))

  it("bound a batch by its bytes", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const payload = "x".repeat(999_998)
        const messages = names("", 30).map((id) => ({ id, topic: "t", payload }))
        yield* transaction(Outbox.enqueue(Schema.String, messages))
        const batches: Array<number> = []
        yield* startRelay(batchPublisher((batch) => (batches.push(batch.length), confirmAll(batch))))
        yield* backlogIs(0)
        expect(batches.toSorted()).toEqual([3, 9, 9, 9])
      })
    ))

  it("do not inherit the transaction that they were started in", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const inherited: Array<boolean> = []
        const broker = makeBroker(() =>
          Effect.map(Effect.serviceOption(SqlClient.TransactionConnection), (tx) => inherited.push(Option.isSome(tx)))
        )
        yield* send("committed")
        const sent = until("sent", () => broker.confirmed.length > 0)
        yield* Effect.flip(
          transaction(Effect.all([enqueue("rolled back"), startRelay(broker.layer), sent, Effect.fail("undo")]))
        )
        yield* backlogIs(0)
        expect([broker.offered, inherited]).toEqual([["committed"], [false]])
      })
    ))

  it("finish the publishes in flight when they close", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const confirm = yield* Deferred.make<void>()
        const broker = makeBroker(() => confirm)
        const scope = yield* Scope.make()
        yield* send("m")
        yield* Scope.extend(startRelay(broker.layer), scope)
        yield* until("in flight", () => broker.offered.length > 0)
        const closing = yield* Effect.fork(Scope.close(scope, Exit.void))
        expect((yield* Outbox.backlog).size).toBe(1)
        yield* Deferred.succeed(confirm, undefined)
        yield* Fiber.join(closing)
        expect((yield* Outbox.backlog).size).toBe(0)
      })
    ))

  it("keep what was confirmed, and hand over the rest at once, when grace runs out", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const stalled = makeBroker(({ id }) => (id === "a/2" ? Effect.never : Effect.void))
        yield* send("a/1", "a/2")
        const relay = startRelay(stalled.layer, { claimTtl: "1 hour", grace: "20 millis" })
        yield* Effect.scoped(
          Effect.zipRight(
            relay,
            until("a/2", () => stalled.offered.includes("a/2"))
          )
        )
        const next = makeBroker()
        yield* startRelay(next.layer)
        yield* backlogIs(0)
        expect(next.offered).toEqual(["a/2"])
      })
    ))

  it.each([
    { batchSize: 0 },
    { maxAttempts: 1.5 },
    { claimTtl: 300 },
    { pollInterval: "0 millis" },
    { grace: "-1 second" }
  ])("refuse the option %o", (options) =>
    expect(withOutbox(url, () => startRelay(makeBroker().layer, options as never))).rejects.toThrow(
      Object.keys(options)[0]
    )
  )
})

describe("operating", () => {
  it("pages through parked messages, and redrives or discards only those named", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const all = names("it's ", 12)
        const broker = makeBroker(() => refuse())
        yield* send(...all)
        yield* Effect.scoped(Effect.zipRight(startRelay(broker.layer, { maxAttempts: 1 }), backlogIs(0, 12)))
        yield* send("waiting")
        const first = yield* Outbox.listParked({ limit: 9 })
        const second = yield* Outbox.listParked({ after: first.at(-1)?.cursor })
        expect([first, second].map((page) => page.map(({ id }) => id))).toEqual([all.slice(0, 9), all.slice(9)])
        expect(yield* Outbox.discard([all[0], "waiting", "unknown"])).toBe(1)
        expect([yield* Outbox.discard([]), yield* Outbox.redrive([all[1], all[2]])]).toEqual([0, 2])
        expect(Exit.isFailure(yield* Effect.exit(Outbox.discard(all[3] as never)))).toBe(true)
        expect(yield* Outbox.backlog).toMatchObject({ size: 3, parked: 9 })
        expect(yield* Outbox.discard("all")).toBe(9)
        expect(count(broker.offered, all[0])).toBe(1)
      })
    ))

  it("tells apart parked messages that share an id", () =>
    withOutbox(url, () =>
      Effect.gen(function* () {
        const messages = ["a", "b", "c"].map((topic) => ({ id: "1", topic, payload: "" }))
        yield* transaction(Outbox.enqueue(Schema.String, messages))
        const relay = startRelay(makeBroker(() => refuse()).layer, { maxAttempts: 1 })
        yield* Effect.scoped(Effect.zipRight(relay, backlogIs(0, 3)))
        const [a, b, c] = yield* Outbox.listParked()
        expect([yield* Outbox.discard([a]), yield* Outbox.redrive([b])]).toEqual([1, 1])
        expect(yield* Outbox.listParked()).toEqual([c])
      })
    ))

  it("reports the backlog's size and age, and counts outcomes", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        expect(yield* Outbox.backlog).toEqual({ size: 0, age: Duration.zero, parked: 0 })
        yield* send("a/1", "a/2", "a/3", "good")
        yield* query(`UPDATE ${table} SET enqueued_at = now() - interval '1 hour'`)
        const broker = makeBroker(({ id }) => (id === "good" ? Effect.void : refuse()))
        yield* Effect.scoped(Effect.zipRight(startRelay(broker.layer, { ...quick, maxAttempts: 2 }), backlogIs(2, 1)))
        const { backlogAge, backlogSize, failed, parked, published } = Outbox.metrics
        expect([(yield* Metric.value(published)).count, (yield* Metric.value(failed)).count]).toEqual([1, 2])
        yield* startRelay(broker.layer)
        yield* eventually(Effect.map(Metric.value(parked), ({ value }) => value === 1))
        expect((yield* Metric.value(backlogSize)).value).toBe(2)
        expect((yield* Metric.value(backlogAge)).value / 3600).toBeCloseTo(1, 1)
      }).pipe(Effect.tagMetrics("table", table))
    ))
})
