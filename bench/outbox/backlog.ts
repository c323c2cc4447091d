// The relay's rate against the size of its backlog, with default settings and a publisher that does nothing.
// Usage: npx tsx bench/outbox/backlog.ts [rounds] [filter]
import { PgClient } from "@effect/sql-pg"
import { Deferred, Effect, Layer, Logger, LogLevel, Redacted } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { cpus, loadavg } from "node:os"
import { startPostgres } from "../../scripts/servers/index.js"

const rounds = Number(process.argv[2] ?? 3)
const filter = process.argv[3] ?? ""
const sizes = [100_000, 1_000_000]

/** `key` is SQL for the ordering key of row `n` of `size`. Nothing of the key "stuck" can be sent. */
const shapes = [
  { name: "no keys", key: () => "NULL" },
  { name: "a key each", key: () => "'order-' || n" },
  { name: "three messages a key", key: () => "'order-' || n / 3 + (random() * 20)::int" },
  { name: "1,000 keys in turn", key: () => "'account-' || n % 1000" },
  { name: "10,000 keys at random", key: () => "'account-' || (random() * 10000)::int" },
  { name: "stuck key: every second row", key: () => "CASE WHEN n % 2 = 1 THEN 'stuck' END" },
  { name: "stuck key: the first half", key: (size: number) => `CASE WHEN n <= ${size / 2} THEN 'stuck' END` },
  {
    name: "stuck key: among 1,000 keys",
    key: () => "CASE WHEN n % 2 = 1 THEN 'stuck' ELSE 'account-' || n % 2000 END"
  },
  { name: "scattered: ten messages a key", key: (size: number) => `'account-' || (random() * ${size / 10})::int` },
  { name: "scattered: two messages a key", key: (size: number) => `'account-' || (random() * ${size / 2})::int` },
  {
    name: "stuck key: among scattered keys",
    key: (size: number) => `CASE WHEN n % 2 = 1 THEN 'stuck' ELSE 'account-' || (random() * ${size / 20})::int END`
  },
  { name: "scattered: a few busy keys of 10,000", key: () => "'account-' || power(10000, random())::int" }
].filter(({ name }) => name.includes(filter))

const postgres = await startPostgres()
const inDatabase = (name: string) =>
  Effect.provide(PgClient.layer({ url: Redacted.make(postgres.url.replace(/postgres$/, name)) }))

/** Makes a database afresh. Filling takes far longer than draining, so each round drains a copy. */
const copy = (template: string, name: string) =>
  Effect.gen(function* () {
    const sql = yield* PgClient.PgClient
    yield* sql.unsafe(`DROP DATABASE IF EXISTS ${name}`)
    yield* sql.unsafe(`CREATE DATABASE ${name} TEMPLATE ${template}`)
    yield* sql`CHECKPOINT`
  })

/** Fills a new table, which has no statistics, and gives the number of messages that can be sent. */
const fill = (size: number, key: string) =>
  Effect.gen(function* () {
    const sql = yield* PgClient.PgClient
    yield* sql.unsafe(Outbox.migrationSql())
    yield* sql`ALTER TABLE idempotency_outbox SET (autovacuum_enabled = off)`
    yield* sql.unsafe(`
      INSERT INTO idempotency_outbox (head, payload)
      SELECT json_strip_nulls(json_build_object('id', gen_random_uuid(), 'topic', 'orders', 'source', 'shop', 'orderingKey', ${key})),
        json_build_object('orderId', n, 'amount', 1999)
      FROM generate_series(1, ${size}) AS n`)
    const rows =
      yield* sql`SELECT count(*) FROM idempotency_outbox WHERE head ->> 'orderingKey' IS DISTINCT FROM 'stuck'`.values
    return Number(rows[0]?.[0])
  })

/** Messages per second, from the relay's start until the last one is confirmed and deleted. */
const drain = (expected: number) =>
  Effect.gen(function* () {
    const done = yield* Deferred.make<void>()
    const refusal = new Outbox.Unsendable({ message: "stuck" })
    let sent = 0
    const publisher = Layer.succeed(Outbox.Publisher, {
      publish: (messages) =>
        Effect.sync(() =>
          messages.map(({ orderingKey }) => {
            if (orderingKey === "stuck") return refusal
            if (++sent === expected) Deferred.unsafeDone(done, Effect.void)
            return "confirmed"
          })
        )
    })
    const sql = yield* PgClient.PgClient
    yield* sql`ALTER TABLE idempotency_outbox RESET (autovacuum_enabled)`
    const started = performance.now()
    yield* Effect.provide(
      Deferred.await(done),
      Layer.provide(Outbox.layerRelay(), [publisher, Outbox.layer({ source: "shop" })])
    )
    const seconds = (performance.now() - started) / 1000
    const left =
      yield* sql`SELECT 1 FROM idempotency_outbox WHERE head ->> 'orderingKey' IS DISTINCT FROM 'stuck' LIMIT 1`
    if (sent !== expected || left.length > 0) throw new Error(`Sent ${sent} of ${expected}, or some were left`)
    return expected / seconds
  })

const median = (rates: ReadonlyArray<number>): number => rates.toSorted((a, b) => a - b)[rates.length >> 1] ?? NaN
const whole = (rate: number): string => Math.round(rate).toLocaleString("en")
const summary = (rates: ReadonlyArray<number>): string =>
  `${whole(median(rates))} (${whole(Math.min(...rates))} to ${whole(Math.max(...rates))})`

/** Prepares a backlog, and gives an Effect that drains a copy of it. */
const prepare = (size: number, key: string) =>
  Effect.gen(function* () {
    yield* copy("template0", `backlog_${size}`)
    const expected = yield* fill(size, key).pipe(inDatabase(`backlog_${size}`))
    return Effect.zipRight(copy(`backlog_${size}`, "round"), drain(expected).pipe(inDatabase("round")))
  })

const main = Effect.gen(function* () {
  const table: Record<string, Record<string, string>> = {}
  for (const { key, name } of shapes) {
    const drains = yield* Effect.forEach(sizes, (size) => prepare(size, key(size)))
    yield* Effect.all(drains.slice(0, 1)) // Warms the JIT.
    const rates = sizes.map((): Array<number> => [])
    for (let round = 1; round <= rounds; round++) {
      for (const [index, measure] of drains.entries()) {
        const rate = yield* measure
        rates[index]?.push(rate)
        console.error(
          `${name}, ${whole(sizes[index] ?? NaN)} rows, round ${round}: ${whole(rate)}/s, load ${loadavg()[0]}`
        )
      }
    }
    const [small = [], large = []] = rates
    const ratio = (median(large) / median(small)).toFixed(2)
    table[name] = { "100,000 rows": summary(small), "1,000,000 rows": summary(large), ratio }
  }
  console.log(`Messages per second: median (range) of ${rounds} rounds, on ${cpus().length} x ${cpus()[0]?.model}`)
  console.table(table)
})

try {
  await main.pipe(inDatabase("postgres"), Logger.withMinimumLogLevel(LogLevel.Error), Effect.runPromise)
} finally {
  await postgres.stop()
}
