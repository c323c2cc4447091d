// Deletes a thousand rows at a time and hands them over: no confirmation, no ordering keys, no retries.
import type { Open } from "../../harness/contestant.js"
import { openPool } from "../clients.js"
import { relayContestant } from "./drain.js"

const take = `DELETE FROM floor_outbox
              WHERE id = ANY (ARRAY (SELECT id FROM floor_outbox ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED))
              RETURNING payload`

const open: Open = async (setting) => {
  const pool = openPool(setting)
  await pool.query("CREATE TABLE IF NOT EXISTS floor_outbox (id bigint PRIMARY KEY, payload json NOT NULL)")
  const drain = async (deliver: (order: number) => void): Promise<void> => {
    for (let taken = 1; taken > 0;) {
      const { rows } = await pool.query<{ payload: { order: number } }>(take)
      for (const { payload } of rows) deliver(payload.order)
      taken = rows.length
    }
  }
  return relayContestant({
    fill: async (count) => {
      await pool.query(
        "INSERT INTO floor_outbox SELECT n, json_build_object('order', n) FROM generate_series(0, $1::int - 1) n",
        [count]
      )
      await pool.query("ANALYZE floor_outbox")
    },
    start: async (deliver) => {
      const drains = Promise.all([drain(deliver), drain(deliver)])
      return () => drains
    },
    hasUnsent: async () => (await pool.query("SELECT FROM floor_outbox LIMIT 1")).rowCount === 1,
    close: () => pool.end()
  })
}

export default open
