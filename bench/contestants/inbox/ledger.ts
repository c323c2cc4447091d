// Every inbox handler inserts one ledger row, so the ledger counts the runs that committed.
import type { Budget, Contestant, Phase, Sample, Setting } from "../../harness/contestant.js"
import { expectCount } from "../../harness/contestant.js"
import { openPool } from "../clients.js"

export const insertEntry = "INSERT INTO ledger (order_number) VALUES ($1)"
export const insertEntries = "INSERT INTO ledger (order_number) SELECT unnest($1::int[])"

/** Creates the ledger, and voids a phase that leaves it without exactly one row for each message. */
export const audited = async (setting: Setting, contestant: Contestant): Promise<Contestant> => {
  const pool = openPool(setting)
  // The contestants start together, and concurrent CREATEs of one table collide.
  await pool.query("SELECT pg_advisory_xact_lock(1); CREATE TABLE IF NOT EXISTS ledger (order_number int NOT NULL)")
  let messages = 0
  return {
    run: async (phase: Phase, budget: Budget): Promise<Sample> => {
      const sample = await contestant.run(phase, budget)
      if (phase === "first") messages = sample.calls
      const { rows } = await pool.query(
        "SELECT count(*)::int AS rows, count(DISTINCT order_number)::int AS orders FROM ledger"
      )
      expectCount("ledger rows", rows[0].rows, messages)
      expectCount("orders in the ledger", rows[0].orders, messages)
      return sample
    },
    close: () => Promise.all([contestant.close(), pool.end()])
  }
}
