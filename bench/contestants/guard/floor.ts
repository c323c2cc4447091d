// A claim and a confirm, one bare command or prepared statement each: no owner token, no waiting, no batching.
import { hash } from "node:crypto"
import type { Open, Setting } from "../../harness/contestant.js"
import { promiseContestant } from "../../harness/loops.js"
import { Workload } from "../../harness/workload.js"
import { connectRedis, openPool } from "../clients.js"

type Awaitable<A> = A | Promise<A>

interface Bare {
  /** Gives the record if there is one, and otherwise claims the key. */
  readonly claim: (key: string) => Awaitable<string | null | undefined>
  readonly confirm: (key: string, record: string) => Awaitable<unknown>
  readonly reset?: () => void
  readonly close: () => Promise<unknown>
}

const memory = (): Bare => {
  const records = new Map<string, string>()
  return {
    claim: (key) => records.get(key) ?? void records.set(key, ""),
    confirm: (key, record) => records.set(key, record),
    reset: () => records.clear(),
    close: async () => {}
  }
}

const postgres = async (setting: Setting): Promise<Bare> => {
  const pool = openPool(setting)
  await pool.query("CREATE TABLE IF NOT EXISTS floor_records (key text PRIMARY KEY, record text)")
  const claim = `WITH claimed AS (INSERT INTO floor_records VALUES ($1) ON CONFLICT DO NOTHING)
                 SELECT record FROM floor_records WHERE key = $1`
  const confirm = "UPDATE floor_records SET record = $2 WHERE key = $1"
  return {
    claim: async (key) => (await pool.query({ name: "claim", text: claim, values: [key] })).rows[0]?.record,
    confirm: (key, record) => pool.query({ name: "confirm", text: confirm, values: [key, record] }),
    close: () => pool.end()
  }
}

export const redis = async (setting: Setting): Promise<Bare> => {
  const client = await connectRedis(setting)
  return {
    claim: (key) => client.set(`charge:${key}`, "", { NX: true, GET: true, PX: 300_000 }),
    confirm: (key, record) => client.set(`charge:${key}`, record),
    close: () => client.close()
  }
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const bare = await { memory, postgres, redis, cluster: redis }[setting.store](setting)
  return promiseContestant(workload, {
    ...bare,
    call: async (order) => {
      const key = workload.key(order)
      const input = workload.input(order)
      const digest = input ? hash("sha256", JSON.stringify(input), "base64") : ""
      const record = await bare.claim(key)
      if (record) return record.startsWith(digest) ? JSON.parse(record.slice(digest.length)) : undefined
      const receipt = await workload.handle(order)
      await bare.confirm(key, digest + JSON.stringify(receipt))
      return receipt
    }
  })
}

export default open
