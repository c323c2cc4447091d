import type { Scenario } from "../harness/scenario.js"
import type { Store } from "../harness/stores.js"
import { redisInfo, usedTables, withPostgres, withRedis } from "../harness/stores.js"
import type { Field } from "./field.js"
import { onPostgres, onRedis, ours } from "./field.js"

/** What flushing frees: keys, values, expiries and their hash tables, but not client buffers or scripts. */
const redisBytes = ({ url }: Store): Promise<Record<string, number>> =>
  withRedis(url, async (client) => {
    const used = async (): Promise<number> => Number(await redisInfo(client, "used_memory"))
    const [full, , empty] = await Promise.all([used(), client.flushall("SYNC"), used()])
    return { "in memory": full - empty }
  })

/** Tables with their indexes: first with the dead rows and half-empty pages that the writes left, then rewritten. */
const postgresBytes = ({ url }: Store): Promise<Record<string, number>> =>
  withPostgres(url, async (client) => {
    const tables = await usedTables(client)
    const size = async (): Promise<number> => {
      const query = "SELECT sum(pg_total_relation_size(name)) AS bytes FROM unnest($1::regclass[]) name"
      return Number((await client.query(query, [tables])).rows[0].bytes)
    }
    const written = await size()
    await client.query(`VACUUM FULL ${tables.join(", ")}`)
    return { "as written": written, compacted: await size() }
  })

const scenario = (field: Field, weigh: NonNullable<Scenario["weigh"]>): Scenario => ({
  id: `target/bytes/${field.id}`,
  title: `Bytes for a processed key, ${field.name}`,
  store: field.store,
  work: { concurrency: 64 },
  entries: field.entries,
  weigh,
  comparisons: [{ of: ours.name, targets: { "in memory": 1, "as written": 1, compacted: 1 } }]
})

export const bytes: ReadonlyArray<Scenario> = [
  scenario(onRedis, { keys: 50_000, bytes: redisBytes }),
  scenario(onPostgres, { keys: 10_000, bytes: postgresBytes })
]
