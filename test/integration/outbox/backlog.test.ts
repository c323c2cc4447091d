import { Effect, Layer, Metric } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { randomUUID } from "node:crypto"
import pg from "pg"
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest"
import { type Server, startPostgres } from "../../../scripts/servers/index.js"
import { claimSql, type Target } from "../../../src/outbox/relay/claim.js"
import { relaySettingsOf } from "../../../src/outbox/relay/options.js"
import { tableOf } from "../../../src/outbox/table.js"
import { eventually, found, freshTable, names, query, send, sendAll } from "../../outbox/harness.js"
import { makeBroker, startRelay, startRemoteRelay, until, withOutbox } from "../../outbox/harness.js"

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

it("looks up a key once for several messages when more keys share the backlog than a batch holds", async () => {
  const rows = 20_000
  const table = freshTable()
  const lookUps = query(`SELECT idx_scan::int FROM pg_stat_user_indexes WHERE indexrelname = '${table}_key'`)
  await withOutbox(postgres.url, () => sendAll(Array.from({ length: rows }, (_, n) => `k${n % 200}/${n}`)), { table })
  const relayed = Effect.zipRight(drain(table, rows, 100), lookUps)
  const [{ idx_scan }] = await withOutbox(postgres.url, () => relayed, { table })
  // Enqueueing makes one for each message. A batch with one message of each key would make two more.
  expect(Number(idx_scan) / rows).toBeGreaterThan(1)
  expect(Number(idx_scan) / rows).toBeLessThan(1.6)
})

it("reaches a message behind a long busy key, however long apart its scans are", () =>
  withOutbox(postgres.url, () =>
    Effect.gen(function* () {
      const broker = makeBroker(({ orderingKey }) => (orderingKey === "busy" ? Effect.never : Effect.void))
      yield* sendAll([...names("busy/", 25_000), "behind/0"])
      const clock = yield* Effect.clock
      let minutes = 0
      const racing = Object.assign(Object.create(clock), { currentTimeMillis: Effect.sync(() => 60_000 * minutes++) })
      yield* Effect.withClock(startRelay(broker.layer, { batchSize: 10, grace: "1 millis" }), racing)
      yield* until("something is confirmed", () => broker.confirmed.length > 0)
      expect(broker.offered).toEqual(["busy/0", "behind/0"])
    })
  ))

it.each<Target>([
  { _tag: "Scan", after: "0", skip: names("", 10_000) },
  { _tag: "Keys", keys: names("", 2500).map((hash) => [hash, "0"]) }
])("a claim by $_tag hashes what it excludes, however large Postgres thinks the tables", async (target) => {
  const table = freshTable()
  await withOutbox(postgres.url, () => send(...names("a/", 100), ...names("b/", 100)), { table })
  const client = new pg.Client(postgres.url)
  await client.connect()
  onTestFinished(() => client.end())
  const claim = claimSql(tableOf(table), relaySettingsOf({}), randomUUID(), target)
  await client.query(`${claim}; ANALYZE ${table}, ${table}_claims`)
  await client.query(`UPDATE pg_class SET reltuples = 1e9 WHERE relname LIKE '${table}%' AND relkind IN ('r', 'i')`)
  const results = await client.query(`SET work_mem = '64kB'; ${claim.replace("WITH live", "EXPLAIN WITH live")}`)
  const plan = results.at(-1).rows.map(Object.values).join("\n")
  // One that is not hashed runs again for each row, which makes a batch's cost quadratic.
  expect(new Set(plan.match(/\((hashed )?SubPlan/g))).toEqual(new Set(["(hashed SubPlan"]))
})
