import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Metric } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { hash, randomUUID } from "node:crypto"
import pg from "pg"
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest"
import { type Server, startPostgres } from "../../../scripts/servers/index.js"
import { claimSql, type Target } from "../../../src/outbox/postgres/claim.js"
import { relaySettingsOf } from "../../../src/outbox/relay/options.js"
import { tableOf } from "../../../src/outbox/table.js"
import {
  arrivals,
  backlogIs,
  eventually,
  found,
  freshTable,
  names,
  query,
  send,
  sendAll
} from "../../outbox/harness.js"
import { makeBroker, service, startRelay, startRemoteRelay, until, withOutbox } from "../../outbox/harness.js"

let postgres: Server
beforeAll(async () => {
  postgres = await startPostgres({ settings: { autovacuum: "off" } })
})
afterAll(() => postgres?.stop())

const refusal = new Outbox.Unsendable({ message: "stuck" })
const publisher = Layer.succeed(Outbox.Publisher, {
  publish: (messages) =>
    Effect.succeed(messages.map(({ orderingKey }) => (orderingKey === "stuck" ? refusal : "confirmed")))
})

/** Relays `count` messages, and waits until Postgres's statistics show all of that work. */
const drain = (table: string, count: number, batchSize: number) =>
  Effect.gen(function* () {
    const drained = eventually(Effect.map(Metric.value(Outbox.metrics.published), (state) => state.count >= count))
    const relay = startRemoteRelay(postgres.url, table, publisher, { batchSize, listen: false })
    yield* Effect.scoped(Effect.zipRight(relay, drained))
    // A backend reports its counts as it ends.
    yield* found(`SELECT FROM pg_stat_user_tables WHERE relname = '${table}' AND n_tup_del = ${count}`)
  }).pipe(Effect.tagMetrics("table", table))

describe("a backlog with a stuck key", () => {
  const rows = 60_000

  it.each([
    ["no statistics", "", ""],
    ["statistics of an empty table", "VACUUM ANALYZE", ""],
    ["fresh statistics", "", "ANALYZE"]
  ])("is drained by reading each row a few times, with %s", (_, before, after) =>
    withOutbox(postgres.url, (table) =>
      Effect.gen(function* () {
        if (before) yield* query(`${before} ${table}`)
        const name = (n: number) =>
          [`stuck/${n}`, `stuck/${n}`, `stuck/${n}`, `m${n}`, `k${n}/0`, `k${n % 100}/${n}`][n % 6]
        yield* sendAll(Array.from({ length: rows }, (_, n) => name(n)))
        if (after) yield* query(`${after} ${table}`)
        yield* drain(table, rows / 2, 50)
        const [{ reads }] = yield* query(`
          SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid) AS reads
          FROM pg_stat_user_tables AS t WHERE relname = '${table}'`)
        // Stepping over the stuck rows for each of 600 batches would make this 300.
        expect(Number(reads) / rows).toBeLessThan(60)
      })
    )
  )
})

it("drains a backlog without reading another source's", () =>
  withOutbox(postgres.url, (table) =>
    Effect.gen(function* () {
      yield* (yield* service(table, "billing"))(sendAll(names("theirs", 50_000)))
      yield* sendAll(names("ours", 1000))
      yield* drain(table, 1000, 50)
      const [{ reads }] = yield* query(
        `SELECT sum(idx_tup_read) AS reads FROM pg_stat_user_indexes WHERE relname = '${table}'`
      )
      expect(Number(reads)).toBeLessThan(25_000)
    })
  ))

/** The same spread in every run, with no period that a batch could fall in step with. */
const scatter = (rows: number, keys: number) =>
  Array.from({ length: rows }, (_, n) => `k${hash("md5", String(n), "buffer").readUInt32BE() % keys}/${n}`)

const withTime = (read: () => number) =>
  Effect.map(Effect.clock, (clock) => Object.assign(Object.create(clock), { currentTimeMillis: Effect.sync(read) }))

it.each([
  ["more keys share the backlog than a batch holds", Array.from({ length: 20_000 }, (_, n) => `k${n % 200}/${n}`)],
  ["each key's messages lie far apart", scatter(20_000, 5000)]
])("looks up few messages by their key when %s", async (_, messages) => {
  const table = freshTable()
  const lookUps = query(`SELECT idx_scan::int FROM pg_stat_user_indexes WHERE indexrelname = '${table}_key'`)
  await withOutbox(postgres.url, () => sendAll(messages), { table })
  const relayed = Effect.zipRight(drain(table, messages.length, 100), lookUps)
  const [{ idx_scan }] = await withOutbox(postgres.url, () => relayed, { table })
  // Enqueueing makes one for each message.
  expect(Number(idx_scan) / messages.length).toBeGreaterThan(1)
  expect(Number(idx_scan) / messages.length).toBeLessThan(1.4)
})

it("leaves no message of a backlog to the scan's next pass", () =>
  withOutbox(postgres.url, () =>
    Effect.gen(function* () {
      const messages = scatter(20_000, 200)
      const broker = makeBroker()
      yield* sendAll(messages)
      // The scan starts over only as time passes.
      yield* Effect.withClock(startRelay(broker.layer, { batchSize: 50 }), yield* withTime(() => 0))
      yield* Effect.timeoutOption(backlogIs(0), "60 seconds")
      expect(broker.confirmed).toHaveLength(messages.length)
      for (const key of names("k", 200)) expect(arrivals(broker.confirmed, key)).toEqual(arrivals(messages, key))
    })
  ))

it("reaches a message behind a long busy key, however long apart its scans are", () =>
  withOutbox(postgres.url, () =>
    Effect.gen(function* () {
      const broker = makeBroker(({ orderingKey }) => (orderingKey === "busy" ? Effect.never : Effect.void))
      yield* sendAll([...names("busy/", 25_000), "behind/0"])
      let minutes = 0
      const racing = yield* withTime(() => 60_000 * minutes++)
      yield* Effect.withClock(startRelay(broker.layer, { batchSize: 10, grace: "1 millis" }), racing)
      yield* until("something is confirmed", () => broker.confirmed.length > 0)
      expect(broker.offered).toEqual(["busy/0", "behind/0"])
    })
  ))

it("reports a key that it is asked to follow while a batch has it, so that the key is not forgotten", () =>
  withOutbox(postgres.url, (table) =>
    Effect.gen(function* () {
      const sql = yield* PgClient.PgClient
      const claim = (target: Target) =>
        sql
          .unsafe(claimSql({ table: tableOf(table), lane: 0 }, relaySettingsOf({}), randomUUID(), target).join(";"))
          .raw.pipe(Effect.map((results) => JSON.parse(results.at(-1).rows[0].claimed)))
      yield* send("a/1")
      const [{ key_hash }] = yield* query(`SELECT key_hash::text FROM ${table}`)
      expect(yield* claim({ _tag: "Scan", after: "0", skip: [], frontier: "0" })).toMatchObject({
        count: 1,
        passed: []
      })
      const followed = yield* claim({ _tag: "Keys", keys: [[key_hash, "0"]], frontier: "9" })
      expect(followed).toMatchObject({ count: 0, passed: [key_hash] })
    })
  ))

it.each<Target>([
  { _tag: "Scan", after: "0", skip: names("", 10_000), frontier: "0" },
  { _tag: "Keys", keys: names("", 2500).map((hash) => [hash, "0"]), frontier: "1000" }
])("a claim by $_tag hashes what it excludes, however large Postgres thinks the tables", async (target) => {
  const table = freshTable()
  await withOutbox(postgres.url, () => send(...names("a/", 100), ...names("b/", 100)), { table })
  const client = new pg.Client(postgres.url)
  await client.connect()
  onTestFinished(() => client.end())
  const claim = claimSql({ table: tableOf(table), lane: 0 }, relaySettingsOf({}), randomUUID(), target).join(";")
  await client.query(`${claim}; ANALYZE ${table}, ${table}_claims`)
  await client.query(`UPDATE pg_class SET reltuples = 1e9 WHERE relname LIKE '${table}%' AND relkind IN ('r', 'i')`)
  const results = await client.query(`SET work_mem = '64kB'; ${claim.replace("WITH live", "EXPLAIN WITH live")}`)
  const plan = results.at(-1).rows.map(Object.values).join("\n")
  // One that is not hashed runs again for each row, which makes a batch's cost quadratic.
  expect(new Set(plan.match(/\((hashed )?SubPlan/g))).toEqual(new Set(["(hashed SubPlan"]))
})
