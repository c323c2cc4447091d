import { Effect, Logger, LogLevel, Metric, Schema } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { describe, expect, inject, it } from "vitest"
import { collectLogs, type Log } from "../support/scenario.js"
import { backlogIs, freshTable, makeBroker, messageOf, names, query, quick, refuse, send } from "./harness.js"
import { sendWith, service, startRelay, transaction, until, withOutbox } from "./harness.js"

const url = inject("postgresUrl")

describe.concurrent("services that share a table", () => {
  it.each(["billing", `it's "$1" \\ 請求`, null])("each reach their own broker, one with the source %j", (source) =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const other = yield* service(table, source)
        const [ours, theirs] = [makeBroker(), makeBroker()]
        yield* startRelay(ours.layer)
        yield* other(startRelay(theirs.layer))
        for (const n of names("", 50))
          yield* Effect.all([send(`ours${n}`, `k/ours${n}`), other(send(`theirs${n}`, `k/theirs${n}`))])
        yield* Effect.all([backlogIs(0), other(backlogIs(0))])
        expect(ours.confirmed.toSorted()).toEqual([...names("ours", 50), ...names("k/ours", 50)].toSorted())
        expect(theirs.confirmed.toSorted()).toEqual([...names("theirs", 50), ...names("k/theirs", 50)].toSorted())
      })
    )
  )

  it("do not wait behind each other's ordering keys, or see each other's parked messages", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        const billing = yield* service(table, "billing")
        yield* billing(send("k/1", "k/2"))
        yield* billing(startRelay(makeBroker(() => refuse()).layer, { ...quick, maxAttempts: 1 }))
        yield* billing(backlogIs(1, 1))
        expect(yield* Outbox.backlog).toMatchObject({ size: 0, parked: 0 })
        expect(yield* Effect.all([Outbox.listParked(), Outbox.redrive("all"), Outbox.discard(["k/1"])])).toEqual([
          [],
          0,
          0
        ])
        const broker = makeBroker()
        yield* send("k/3")
        yield* startRelay(broker.layer)
        yield* backlogIs(0)
        expect(broker.offered).toEqual(["k/3"])
        expect(yield* billing(Outbox.listParked())).toMatchObject([{ id: "k/1" }])
      })
    ))

  it("keep a message that names another as its source", () =>
    withOutbox(url, (table) =>
      Effect.gen(function* () {
        yield* transaction(Outbox.enqueue(Schema.String, { ...messageOf("forwarded"), source: "billing" }))
        const billing = yield* service(table, "billing")
        expect(yield* Effect.all([Outbox.backlog, billing(Outbox.backlog)])).toMatchObject([{ size: 1 }, { size: 0 }])
      })
    ))

  it("can enqueue, all at once, before any Layer has started", async () => {
    const table = freshTable()
    await withOutbox(url, () => query(Outbox.migrationSql({ table })))
    const sources = ["shop", "billing", "mail"]
    const sends = sources.flatMap((source) => names(source, 3).map((id) => sendWith(url, { table, source }, id)))
    await Effect.runPromise(Effect.all(sends, { concurrency: "unbounded" }))
    for (const source of sources) {
      const broker = makeBroker()
      await withOutbox(url, () => Effect.zipRight(startRelay(broker.layer), backlogIs(0)), { table, source })
      expect(broker.confirmed.toSorted()).toEqual(names(source, 3))
    }
  })

  it("can start, all at once, and enqueue under SERIALIZABLE", async () => {
    const table = freshTable()
    const strict = `${url}?options=-c%20default_transaction_isolation%3Dserializable`
    const run = (source: string, key: string) => {
      const sends = names(`${key}/`, 10).map((id) => sendWith(strict, { table, source }, id))
      return withOutbox(strict, () => Effect.all(sends, { concurrency: 2 }), { table, source })
    }
    await Promise.all([run("shop", "a"), run("shop", "b"), run("billing", "a"), run("billing", "b")])
    expect(await withOutbox(url, () => Outbox.backlog, { table })).toMatchObject({ size: 20 })
  })

  it("report a source that has messages and no relay, but not one whose relay is stuck", () =>
    withOutbox(url, (table) => {
      const logs: Array<Log> = []
      return Effect.gen(function* () {
        const [renamed, stuck] = [yield* service(table, "old name"), yield* service(table, "stuck")]
        yield* stuck(send("waiting"))
        yield* renamed(send("left behind"))
        const hanging = startRelay(makeBroker(() => Effect.never).layer, { ...quick, grace: "0 millis" })
        yield* Logger.withMinimumLogLevel(stuck(hanging), LogLevel.None)
        yield* startRelay(makeBroker().layer)
        yield* until("it is reported", () => logs.length > 0)
        expect(logs).toMatchObject([{ message: expect.stringContaining('Outbox.layer({ source: "old name" })') }])
        expect(yield* Metric.value(Outbox.metrics.strandedSources)).toMatchObject({ value: 1 })
        const broker = makeBroker()
        yield* renamed(Effect.zipRight(startRelay(broker.layer), backlogIs(0)))
        expect(broker.confirmed).toEqual(["left behind"])
      }).pipe(
        Effect.tagMetrics("table", table),
        Logger.withMinimumLogLevel(LogLevel.Error),
        Effect.provide(collectLogs(logs))
      )
    }))
})
