import { Effect } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { readFileSync } from "node:fs"
import { expect, inject, it } from "vitest"
import { arrivals, backlogIs, makeBroker, query, send, startRelay, withOutbox } from "../outbox/harness.js"

const url = inject("postgresUrl")
const sample = (name: string) => readFileSync(new URL(`samples/${name}`, import.meta.url), "utf8")
const byId = (envelopes: Array<{ id: string }>) => Object.fromEntries(envelopes.map((each) => [each.id, each]))

it("opens and relays an outbox written by version 1", async () => {
  await withOutbox(url, () => query(sample("outbox-v1.sql")))
  const relayAll = Effect.gen(function* () {
    const broker = makeBroker()
    const added = yield* send("a/5")
    yield* startRelay(broker.layer)
    yield* backlogIs(4, 1)
    expect(arrivals(broker.offered, "a")).toEqual([])
    expect(yield* Outbox.listParked()).toMatchObject([{ id: "a/1", attempts: 1, error: "no route" }])
    yield* Outbox.redrive("all")
    yield* backlogIs(0)
    expect(arrivals(broker.confirmed, "a")).toEqual(["a/1", "a/2", "a/3", "a/4", "a/5"])
    const published = broker.messages.map(({ body }) => JSON.parse(body))
    expect(byId(published)).toEqual(byId([...JSON.parse(sample("outbox-v1.json")), ...added]))
  })
  await withOutbox(url, () => relayAll, { table: "outbox_v1" })
})

it("keeps the SQL of version 1 as its first step", () => {
  const [, ddl] = /\n(CREATE TABLE.*)\nCOMMENT ON/s.exec(sample("outbox-v1.sql")) ?? []
  expect(Outbox.migrationSql({ table: "outbox_v1" })).toContain(ddl)
})

it("opens and relays an outbox written by version 2, each source apart", async () => {
  await withOutbox(url, () => query(sample("outbox-v2.sql")))
  for (const { envelopes, source } of JSON.parse(sample("outbox-v2.json"))) {
    const relayAll = Effect.gen(function* () {
      const broker = makeBroker()
      const added = yield* send("a/5")
      yield* startRelay(broker.layer)
      yield* backlogIs(4, 1)
      expect(arrivals(broker.offered, "a")).toEqual([])
      yield* Outbox.redrive("all")
      yield* backlogIs(0)
      expect(arrivals(broker.confirmed, "a")).toEqual(["a/1", "a/2", "a/3", "a/4", "a/5"])
      expect(byId(broker.messages.map(({ body }) => JSON.parse(body)))).toEqual(byId([...envelopes, ...added]))
    })
    await withOutbox(url, () => relayAll, { table: "outbox_v2", source })
  }
})

it("keeps the SQL of version 2 as its second step", () => {
  const [, ddl] = /\n(ALTER TABLE "outbox_v2" ADD .*)\nIF starts_with/s.exec(sample("outbox-v2.sql")) ?? []
  expect(Outbox.migrationSql({ table: "outbox_v2" })).toContain(ddl)
})
