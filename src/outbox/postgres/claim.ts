import { literal } from "../../sql/query.js"
import type { RelaySettings } from "../relay/options.js"
import { keyOrder, type Lane } from "../table.js"

/** Integers that came from Postgres, as an SQL array. */
export const bigints = (values: ReadonlyArray<string>): string => `'{${values.join(",")}}'::bigint[]`

/** An SQL interval. */
export const interval = (millis: number | string): string => `${millis} * interval '1 millisecond'`

/** Ordering keys, by hash, each with a `seq` that marks a place in that key. */
export type KeyPlaces = ReadonlyArray<readonly [keyHash: string, seq: string]>

/** Where to look for a batch. `frontier` is the highest `seq` that this relay's scans have reached. */
export type Target = Scan | Keys

/** Due retries, then ready rows past `after` that are not of a key in `skip`. */
interface Scan {
  readonly _tag: "Scan"
  readonly after: string
  readonly skip: ReadonlyArray<string>
  readonly frontier: string
}

/** These keys, each past its place and as far as the frontier. What lies beyond is cheaper to scan. */
interface Keys {
  readonly _tag: "Keys"
  readonly keys: KeyPlaces
  readonly frontier: string
}

/** What a claim took and what it saw on the way. */
export interface Claimed {
  readonly count: number
  readonly bytes: number
  /** The last ready row that the scan took or stepped over. */
  readonly reached: string | null
  /** Whether no ready row lies beyond it. */
  readonly atEnd: boolean
  /** Keys with several ready rows behind a failed one, each with the first of those rows. */
  readonly stuck: KeyPlaces
  /** Keys that may have rows behind the scan which it did not take. */
  readonly passed: ReadonlyArray<string>
  /** The server's time for the search, in milliseconds. */
  readonly cost: number
}

/** A batch ends with the message that takes it past this many bytes. */
export const batchBytes = 8 * 1024 * 1024

/** The ready rows past `seq`. Only the (lane, due_at, seq) index fits this form, whatever the statistics say. */
const readyAfter = (lane: number, seq: string): string =>
  `lane = ${lane} AND due_at IS NOT NULL AND (due_at, seq) > ('-infinity', ${seq}) AND due_at <= '-infinity' ORDER BY due_at, seq`

const highestSeq = "9223372036854775807"

/** A key's rows from `seq` on, in order. */
export const keyFrom = (keyHash: string, seq: string, upTo: string = highestSeq): string =>
  `key_hash = ${keyHash} AND ${keyOrder} BETWEEN ${seq} AND ${upTo} ORDER BY ${keyOrder}`

/** `KeyPlaces` as a table named `place`. */
export const places = (keys: KeyPlaces): string =>
  `unnest(${bigints(keys.map(([key]) => key))}, ${bigints(keys.map(([, seq]) => seq))}) AS place (hash, seq)`

// Postgres hashes a NOT IN only if it expects few rows, and otherwise runs the query again for every value. What it
// expects grows with the table, but not through an array.
const notAmong = (value: string, query: string): string => `${value} NOT IN (SELECT unnest(ARRAY(${query})))`

const claimedKeys = "SELECT unnest(key_hashes) FROM live"
const isFree = (busyKeys: string): string =>
  `CASE WHEN key_hash IS NULL THEN ${notAmong("seq", "SELECT unnest(seqs) FROM live")} ELSE ${notAmong("key_hash", busyKeys)} END`

// `due` is the retries, `span` the next ready rows, and `ready` those of them that no other batch has.
// `span` bounds the work of one claim, and is read only as far as `ready` needs. Retries get half a batch at most.
// A key is `blocked` if it may have an earlier row than those found, and is then read from its head.
// `crossed` has a LIMIT because a filter on `seq` alone would read the rest of `span`.
const scan = ({ lane, table }: Lane, size: number, { after, frontier, skip }: Scan): string => `
  due AS MATERIALIZED (
    SELECT seq, key_hash, previous, octet_length(payload) AS bytes FROM ${table.name}
    WHERE lane = ${lane} AND due_at > '-infinity' AND due_at <= now() AND ${isFree(claimedKeys)}
    ORDER BY due_at LIMIT ${Math.ceil(size / 2)}
  ),
  room AS (SELECT ${size} - count(*) AS n FROM due),
  span AS MATERIALIZED (
    SELECT seq, key_hash, previous, octet_length(payload) AS bytes,
      ${isFree(`${claimedKeys} UNION ALL SELECT unnest(${bigints(skip)})`)} AS free
    FROM ${table.name} WHERE ${readyAfter(lane, after)} LIMIT ${size + 20_000}
  ),
  ready AS MATERIALIZED (SELECT * FROM span WHERE free LIMIT (SELECT n FROM room)),
  found AS NOT MATERIALIZED (SELECT * FROM due UNION ALL SELECT seq, key_hash, previous, bytes FROM ready),
  blocked AS MATERIALIZED (
    SELECT key_hash FROM found WHERE key_hash IS NOT NULL AND previous IS NULL
    UNION ALL SELECT key_hash FROM ${table.name} WHERE seq = ANY (ARRAY(
      SELECT previous FROM found WHERE previous > 0 AND ${notAmong("previous", "SELECT seq FROM found")}
    ))
  ),
  wanted AS MATERIALIZED (
    SELECT key_hash AS hash, 0::bigint AS start, count(*) AS quota, min(seq) AS seen FROM found
    WHERE EXISTS (TABLE blocked) AND NOT ${notAmong("key_hash", "TABLE blocked")} GROUP BY 1
  ),
  loose AS (SELECT seq, key_hash AS hash, bytes FROM found WHERE key_hash IS NULL OR ${notAmong("key_hash", "TABLE blocked")}),
  progress AS MATERIALIZED (
    SELECT CASE WHEN filled THEN last ELSE (SELECT max(seq) FROM span) END AS reached,
      CASE WHEN filled THEN false ELSE (SELECT count(*) FROM span) < ${size + 20_000} END AS at_end
    FROM (SELECT count(*) = (SELECT n FROM room) AS filled, max(seq) AS last FROM ready) AS total
  ),
  passed AS (
    SELECT hash FROM wanted UNION SELECT key_hash FROM progress, LATERAL (
      SELECT * FROM span WHERE reached > ${frontier} LIMIT reached - (SELECT seq FROM span LIMIT 1) + 1
    ) AS crossed
    WHERE NOT free AND key_hash IS NOT NULL AND seq > ${frontier} AND seq <= reached
  )`

const follow = (size: number, { keys }: Keys): string => `
  loose AS (SELECT 0::bigint AS seq, 0::bigint AS hash, 0 AS bytes WHERE false),
  asked AS MATERIALIZED (SELECT *, ${notAmong("hash", claimedKeys)} AS free FROM ${places(keys)}),
  wanted AS (SELECT hash, seq + 1 AS start, ${Math.floor(size / keys.length)} AS quota, seq AS seen FROM asked WHERE free),
  progress AS (SELECT NULL::bigint AS reached, false AS at_end),
  passed AS (SELECT hash FROM asked WHERE NOT free)`

const clockMillis = "(extract(epoch FROM clock_timestamp()) * 1000)"
const started = "effect_idempotency.claim_started"

/**
 * Claims a batch, and gives a `Claimed` as JSON text.
 *
 * A claim is one row that lists its messages and keys, so a message is written once and deleted once. A lane's relays take
 * turns to claim. Whichever of a key's rows the search came across, the batch gets that key's first rows, and none
 * while the very first waits for a retry. So order depends neither on where the search began nor on claims.
 */
export const claimSql = (
  { lane, table }: Lane,
  settings: RelaySettings,
  token: string,
  target: Target
): Array<string> => [
  `SELECT set_config('${started}', ${clockMillis}::text, true) FROM pg_advisory_xact_lock(${literal(table.name)}::regclass::oid::int, ${lane})`,
  `WITH live AS MATERIALIZED (SELECT seqs, key_hashes FROM ${table.sibling("claims")} WHERE expires_at > now()),
  ${target._tag === "Scan" ? scan({ lane, table }, settings.batchSize, target) : follow(settings.batchSize, target)},
  heads AS MATERIALIZED (
    SELECT hash, seen, quota, head.* FROM wanted, LATERAL (
      SELECT seq, octet_length(payload) AS bytes, coalesce(due_at > now(), false) AS waits FROM ${table.name}
      WHERE ${keyFrom("hash", "start", target._tag === "Keys" ? target.frontier : highestSeq)} LIMIT quota
    ) AS head
  ),
  offered AS MATERIALIZED (
    SELECT * FROM loose UNION ALL SELECT seq, hash, bytes FROM heads WHERE ${notAmong("hash", "SELECT hash FROM heads WHERE waits")}
  ),
  cut AS MATERIALIZED (
    SELECT CASE WHEN sum(bytes) > ${batchBytes} THEN (
      SELECT min(seq) FROM (SELECT seq, sum(bytes) OVER (ORDER BY seq) - bytes AS before FROM offered) AS running
      WHERE before >= ${batchBytes}
    ) END AS left_out FROM offered
  ),
  batch AS MATERIALIZED (
    SELECT count(*), sum(bytes) AS bytes, array_agg(seq) AS seqs, array_agg(hash) FILTER (WHERE hash IS NOT NULL) AS hashes
    FROM offered WHERE coalesce(seq < (SELECT left_out FROM cut), true)
  ),
  claim AS (
    INSERT INTO ${table.sibling("claims")} (token, expires_at, seqs, key_hashes)
    SELECT '${token}', clock_timestamp() + ${interval(settings.claimTtl)}, seqs, coalesce(hashes, '{}') FROM batch WHERE count > 0
  )
  SELECT json_build_object(
    'count', count, 'bytes', coalesce(bytes, 0), 'atEnd', at_end AND left_out IS NULL,
    'reached', (CASE WHEN left_out <= reached THEN left_out - 1 ELSE reached END)::text,
    'stuck', ARRAY(SELECT json_build_array(hash::text, seen::text) FROM heads WHERE waits AND quota > 1),
    'passed', ARRAY(SELECT hash::text FROM passed),
    'cost', ${clockMillis} - current_setting('${started}')::numeric
  )::text AS claimed
  FROM batch, cut, progress`
]
