// The guard on a full store. Running it five million times would take minutes, so the server copies one of its records.
import type { Entry, Scenario } from "../harness/scenario.js"
import type { Store } from "../harness/stores.js"
import { withPostgres, withRedis } from "../harness/stores.js"
import type { Field } from "./field.js"
import { onPostgres, onRedis, ours } from "./field.js"

type Fill = (store: Store, count: number) => Promise<unknown>

// A stored key ends in its UUID. Copies spread evenly over the UUIDs' range, so that new keys land all over an index.
const uuidLength = 36
const uuidTail = "-0000-4000-8000-000000000000"
const stepOf = (count: number): number => Math.floor(2 ** 32 / (count + 1))

const fillRedis: Fill = ({ url }, count) =>
  withRedis(url, async (client) => {
    const copy = `
      local prefix = string.sub(KEYS[1], 1, -${uuidLength + 1})
      for n = ARGV[1], ARGV[2] do
        redis.call('COPY', KEYS[1], prefix .. bit.tohex(n * ${stepOf(count)}) .. '${uuidTail}')
      end`
    const template = String(await client.randomkey())
    const missing = count - (await client.dbsize())
    for (let from = 1; from <= missing; from += 100_000) {
      await client.eval(copy, 1, template, from, Math.min(from + 99_999, missing))
    }
    if ((await client.dbsize()) < count) throw new Error(`could not copy the record ${template}`)
    // A snapshot of one store would slow the rounds of the other.
    await client.config("SET", "save", "")
  })

const fillPostgres: Fill = ({ url }, count) =>
  withPostgres(url, async (client) => {
    const { fields, rows } = await client.query("SELECT *, count(*) OVER () AS stored FROM idempotency_keys LIMIT 1")
    const key = `left(key, -${uuidLength}) || lpad(to_hex(n * ${stepOf(count)}), 8, '0') || '${uuidTail}'`
    const columns = fields.slice(0, -1).map(({ name }) => (name === "key" ? key : name))
    await client.query(
      `INSERT INTO idempotency_keys SELECT ${columns.join(", ")}
       FROM (SELECT *, generate_series(1, $1::bigint) AS n FROM (SELECT * FROM idempotency_keys LIMIT 1) one) copies`,
      [count - Number(rows[0].stored)]
    )
    await client.query("VACUUM ANALYZE idempotency_keys")
    await client.query("CHECKPOINT")
  })

const scenario = ({ id, name, store }: Field, fill: Fill): Scenario => {
  // Each size has a server of its own, so that their rounds can alternate.
  const large: Entry = { ...ours, name: "5,000,000 keys", store: () => store() }
  const small: Entry = { ...ours, name: "500,000 keys", role: "reference", store: () => store() }
  return {
    id: `wide/stored/${id}`,
    title: `${name}, five million stored keys`,
    store,
    work: { concurrency: 64 },
    entries: [large, small],
    comparisons: [{ of: large.name, against: small.name }],
    fill: (server, entry, quick) => fill(server, (entry === large ? 5_000_000 : 500_000) / (quick ? 20 : 1))
  }
}

export const stored: ReadonlyArray<Scenario> = [scenario(onRedis, fillRedis), scenario(onPostgres, fillPostgres)]
