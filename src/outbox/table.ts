import { parseTable, type Table } from "../sql/Table.js"
import type { Encoded } from "./Publisher.js"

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

/** Puts the envelope together from a row's `head` and `payload`. The payload is never parsed. */
export const toEncoded = (head: string, payload: string, dedupeId?: string): Encoded => {
  const message = JSON.parse(head) as { -readonly [Field in keyof Encoded]: Encoded[Field] }
  if (dedupeId !== undefined) message.dedupeId = dedupeId
  message.body = `${head.slice(0, head.lastIndexOf("}"))},"payload":${payload}}`
  return message
}
