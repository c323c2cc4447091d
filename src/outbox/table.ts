import { parseTable, type Table } from "../sql/migrate.js"

/** Reads the `table` option. */
export const tableOf = (name: string = "idempotency_outbox"): Table => parseTable(name)

/** The NOTIFY channel of every outbox. The payload is the table's name, as it was written when the table was made. */
export const channel = "effect_idempotency_outbox"

/** `seq` as the key index has it. Given the bare column, the planner may walk the primary key and filter. */
export const keyOrder = "seq + 0"

/** The setting that a relay turns on for its own transactions. */
export const inRelay = "effect_idempotency.in_relay"

/** The rows of a table that one source enqueued. */
export interface Lane {
  /** With its schema. */
  readonly table: Table
  readonly lane: number
}
