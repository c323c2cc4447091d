// The relay's SQL, apart from claiming.
import type { Row as SqlRow } from "../../compat/postgres.js"
import { literal } from "../../sql/query.js"
import type { Table } from "../../sql/Table.js"
import type { Failure, Results, Row } from "../Store.js"
import { type Lane, toEncoded } from "../table.js"
import { bigints, interval, keyFrom, type KeyPlaces, places } from "./claim.js"

const maxErrorLength = 1000
const shelveRows = 2000
const digitsPerTime = 16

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

/** Matches these rows. The subquery keeps the planner from estimating each element, and from changing its plan. */
const seqIn = (rows: ReadonlyArray<Row>): string =>
  `seq = ANY ((SELECT ${bigints(rows.map((row) => row.seq))})::bigint[])`

const toColumns = ({ error, retryIn }: Failure): object => ({
  wait: retryIn,
  refused: Number(error._tag === "Unsendable"),
  error: String(error.message).slice(0, maxErrorLength).toWellFormed().replaceAll("\0", "\uFFFD")
})

// A relay whose claim has lapsed has no say: the rows may be another's by now. That also makes a resend harmless.
const recordFailures = (table: Table, token: string, failed: ReadonlyArray<Failure>): string => {
  const bySeq = Object.fromEntries(failed.map((failure) => [failure.row.seq, toColumns(failure)]))
  return `UPDATE ${table.name} SET (due_at, failures, refusals, last_error) = (
      SELECT coalesce(now() + ${interval("wait")}, 'infinity'), failures + 1, refusals + refused, error
      FROM jsonb_to_record((SELECT ${literal(JSON.stringify(bySeq))}::jsonb) -> seq::text)
        AS failure (wait float8, refused int, error text)
    )
    WHERE ${seqIn(failed.map(({ row }) => row))}
      AND EXISTS (SELECT FROM ${table.sibling("claims")} WHERE token = '${token}' AND expires_at > now())`
}

/** Deletes what the broker confirmed, schedules or parks what it did not, and releases the claim. */
export const settleSql = (table: Table, token: string, { confirmed, failed }: Results): Array<string> => [
  `DELETE FROM ${table.name} WHERE ${seqIn(confirmed)}`,
  ...(failed.length === 0 ? [] : [recordFailures(table, token, failed)]),
  `DELETE FROM ${table.sibling("claims")} WHERE token = '${token}'`
]

/** The token of an empty claim that a lane's relays keep alive, to show that the lane has one. */
const presenceOf = (lane: string | number): string => `lpad(to_hex(${lane}), 32, '0')::uuid`

/** Extends those of these claims that have not lapsed, and clears away what dead relays left. */
export const renewSql = ({ lane, table }: Lane, ttl: number, tokens: ReadonlyArray<string>): Array<string> => [
  `INSERT INTO ${table.sibling("claims")} AS claim VALUES (${presenceOf(lane)}, now() + ${interval(ttl)}, '{}', '{}')
  ON CONFLICT (token) DO UPDATE SET expires_at = greatest(claim.expires_at, excluded.expires_at)`,
  `UPDATE ${table.sibling("claims")} SET expires_at = now() + ${interval(ttl)}
  WHERE token = ANY ('{${tokens.join(",")}}') AND expires_at > now()`,
  `DELETE FROM ${table.sibling("claims")} WHERE token = ANY (ARRAY(
    SELECT token FROM ${table.sibling("claims")} WHERE expires_at <= now() LIMIT 1000 FOR UPDATE SKIP LOCKED
  ))`
]

/** Finds stranded sources. Lane 0 can have rows and no source yet: its first row then names the one that would take it. */
export const strandedSql = ({ lane: own, table }: Lane, age: number): string => `
  SELECT nullif(coalesce(source, head ->> 'source'), '')
  FROM (${table.sibling("sources")} FULL JOIN (VALUES (0)) AS first (lane) USING (lane)) AS known, LATERAL (
    SELECT head, enqueued_at FROM ${table.name} WHERE lane = known.lane AND due_at IS NOT NULL ORDER BY due_at, seq LIMIT 1
  ) AS next
  WHERE lane <> ${own} AND enqueued_at < now() - ${interval(age)} AND NOT EXISTS (
    SELECT FROM ${table.sibling("claims")} WHERE token = ${presenceOf("lane")} AND expires_at > now()
  )`

/**
 * Takes a bounded number of stuck keys' rows out of the scan's way, and gives a hash and a place for each key that
 * may have more. A key's last row always stays ready, and leads the scan back to the key once that can move again.
 */
export const shelveSql = (table: Table, keys: KeyPlaces): string => `
  WITH behind AS MATERIALIZED (
    SELECT hash, seqs FROM ${places(keys)}, LATERAL (SELECT ARRAY(
      SELECT seq FROM ${table.name} WHERE ${keyFrom("hash", "place.seq")}
      LIMIT ${Math.ceil(shelveRows / keys.length)}
    ) AS seqs OFFSET 0) AS next
  ),
  shelved AS (
    UPDATE ${table.name} SET due_at = NULL WHERE seq = ANY (ARRAY(
      SELECT seq FROM ${table.name}
      WHERE seq = ANY (ARRAY(SELECT unnest(seqs[:cardinality(seqs) - 1]) FROM behind)) AND (due_at = '-infinity') IS TRUE
      FOR UPDATE SKIP LOCKED
    ))
  )
  SELECT hash::text, seqs[cardinality(seqs)]::text AS seq FROM behind WHERE cardinality(seqs) > 1`
