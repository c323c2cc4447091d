import type { Row as SqlRow } from "../../compat/postgres.js"
import type { Table } from "../../sql/Table.js"
import type { Row } from "../Store.js"
import { toEncoded } from "../table.js"

/**
 * Reads a claim's messages in order. It is a statement of its own, so that no lock is held while they travel.
 *
 * The driver spends more on a row than the rest of the relay does, so they are packed into one. JSON text cannot hold
 * character 30 raw. Times travel in their binary form, which no session setting changes. Appending nothing to `seqs`
 * fetches that array from TOAST once.
 */
export const readSql = (table: Table, token: string): string => `
  SELECT string_agg(seq::text, ',') AS seqs, string_agg(head::text, chr(30)) AS heads, string_agg(payload, chr(30)) AS payloads,
    encode(string_agg(timestamptz_send(enqueued_at), ''), 'hex') AS times,
    string_agg(
      CASE WHEN key_hash IS NULL AND failures = 0 THEN '' ELSE concat(failures, ' ', refusals, ' ', key_hash) END, ','
    ) AS states
  FROM (
    SELECT * FROM ${table.name}
    WHERE seq = ANY ((SELECT seqs || '{}' FROM ${table.sibling("claims")} WHERE token = '${token}')::bigint[]) ORDER BY seq
  ) AS message`

const digitsPerTime = 16

/** Unpacks the result of `readSql`. */
export const toRows = ([packed = []]: ReadonlyArray<SqlRow>): ReadonlyArray<Row> => {
  const [seqs, allHeads, allPayloads, times, allStates] = packed
  const [heads = [], payloads = []] = [allHeads, allPayloads].map((texts) => texts?.split("\u001e"))
  const states = allStates?.split(",") ?? []
  return (seqs?.split(",") ?? []).map((seq, index) => {
    const state = states[index] ? states[index].split(" ") : undefined
    // Every table counts `seq` from 1, so the microsecond of the enqueue tells their rows apart.
    const dedupeId = `${seq}-${times?.slice(index * digitsPerTime, (index + 1) * digitsPerTime)}`
    return {
      seq,
      keyHash: state?.[2] || undefined,
      failures: Number(state?.[0] ?? 0),
      refusals: Number(state?.[1] ?? 0),
      message: toEncoded(heads[index] as string, payloads[index] as string, dedupeId)
    }
  })
}
