import type { Table } from "../../sql/migrate.js"
import type { Unavailable, Unsendable } from "../Publisher.js"
import type { Row } from "../row.js"
import { interval, seqIn, textLiteral } from "./database.js"
import type { RelaySettings } from "./options.js"

/** An attempt that the broker did not confirm. */
export interface Failure {
  readonly row: Row
  readonly error: Unsendable | Unavailable
}

/** What has become of a batch so far. Rows in neither list were not tried. */
export interface Results {
  readonly confirmed: Array<Row>
  readonly failed: Array<Failure>
}

// When the broker is back, no message should sleep on for long.
const maxOutageBackoff = 5000
const maxErrorLength = 1000

/** Whether this failure was the message's last attempt. */
export const parks = ({ error, row }: Failure, settings: RelaySettings): boolean =>
  error._tag === "Unsendable" && row.refusals + 1 >= settings.maxAttempts

const backoff = ({ error, row }: Failure, { maxBackoff, minBackoff }: RelaySettings): number => {
  const longest = error._tag === "Unsendable" ? maxBackoff : Math.min(maxBackoff, maxOutageBackoff)
  return Math.min(longest, minBackoff * 2 ** row.failures)
}

// A relay whose claim has lapsed has no say: the rows may be another's by now. That also makes a resend harmless.
const recordFailures = (table: Table, settings: RelaySettings, token: string, failed: Array<Failure>): string => {
  const bySeq = failed.map((failure) => [
    failure.row.seq,
    {
      wait: parks(failure, settings) ? null : backoff(failure, settings),
      refused: Number(failure.error._tag === "Unsendable"),
      error: String(failure.error.message).slice(0, maxErrorLength).toWellFormed().replaceAll("\0", "\uFFFD")
    }
  ])
  return `
    UPDATE ${table.name} SET (due_at, failures, refusals, last_error) = (
      SELECT coalesce(now() + ${interval("wait")}, 'infinity'), failures + 1, refusals + refused, error
      FROM jsonb_to_record((SELECT ${textLiteral(JSON.stringify(Object.fromEntries(bySeq)))}::jsonb) -> seq::text)
        AS failure (wait float8, refused int, error text)
    )
    WHERE ${seqIn(failed.map(({ row }) => row))}
      AND EXISTS (SELECT FROM ${table.sibling("claims")} WHERE token = '${token}' AND expires_at > now());`
}

/** Deletes what the broker confirmed, schedules or parks what it did not, and releases the claim. */
export const settleSql = (table: Table, settings: RelaySettings, token: string, results: Results): string => `
  DELETE FROM ${table.name} WHERE ${seqIn(results.confirmed)};
  ${results.failed.length === 0 ? "" : recordFailures(table, settings, token, results.failed)}
  DELETE FROM ${table.sibling("claims")} WHERE token = '${token}'`
