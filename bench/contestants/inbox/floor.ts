// The transaction one would write by hand: a marker insert, then the handler's write.
import type { Open } from "../../harness/contestant.js"
import { loops } from "../../harness/loops.js"
import { Workload } from "../../harness/workload.js"
import { openPool } from "../clients.js"
import { audited, insertEntry } from "./ledger.js"

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const pool = openPool(setting)
  await pool.query("CREATE TABLE IF NOT EXISTS floor_markers (id text PRIMARY KEY)")
  const receive = async (order: number): Promise<void> => {
    const client = await pool.connect()
    await client.query("BEGIN")
    const marker = await client.query("INSERT INTO floor_markers VALUES ($1) ON CONFLICT DO NOTHING", [
      workload.key(order)
    ])
    if (marker.rowCount === 1) await client.query(insertEntry, [workload.charge(order).order])
    await client.query("COMMIT")
    client.release()
  }
  return audited(setting, {
    run: (phase, budget) => workload.measure(phase, budget, loops(setting.concurrency, receive)),
    close: () => pool.end()
  })
}

export default open
