import { type Operation, Reply, type StoredRecord } from "../../storage/Backend.js"
import { failed } from "../../storage/failure.js"

// A record is one string: "1|c|<since>|<owner>|<fingerprint>|<holder>" or "1|p|<since>|<owner>|<fingerprint>|<outcome>".
// The script writes the head, from the server's clock, and never looks past the owner.
const head = /^1\|[cp]\|\d{13}\|/
const ownerAt = 18

/** A record, the milliseconds it has left (-1: for ever, -2: absent) and the server's time. */
export type TimedRecord = readonly [record: string, left: number, now: string]

/** Appends an operation's two arguments for the `apply` script. */
export const pushArguments = (into: Array<string>, operation: Operation): void => {
  if (operation._tag === "Release") {
    into.push("r", `${operation.owner}|`)
  } else if (operation._tag === "Claim") {
    into.push(`c${operation.ttl}`, `${operation.owner}|${operation.fingerprint ?? ""}|${operation.holder}`)
  } else {
    const kind = operation.retention === Infinity ? "p" : `p${operation.retention}`
    into.push(kind, `${operation.owner}|${operation.fingerprint ?? ""}|${operation.outcome}`)
  }
}

const parse = (record: string): { isClaim: boolean; fingerprint: string | undefined; body: string } | undefined => {
  if (!head.test(record)) return undefined
  const fingerprintAt = record.indexOf("|", ownerAt) + 1
  const bodyAt = record.indexOf("|", fingerprintAt) + 1
  if (fingerprintAt === 0 || bodyAt === 0) return undefined
  const fingerprint = record.slice(fingerprintAt, bodyAt - 1) || undefined
  return { isClaim: record[2] === "c", fingerprint, body: record.slice(bodyAt) }
}

const sinceOf = (record: string): number => Number(record.slice(4, ownerAt - 1))

/** Reads one reply of the `apply` script. */
export const toReply = (reply: unknown): Reply => {
  if (reply === 1) return Reply.accepted
  if (reply === 0) return Reply.taken
  if (typeof reply === "string") {
    // A client with `stringNumbers` gives integers as text.
    if (reply === "1" || reply === "0") return toReply(Number(reply))
    const parsed = parse(reply)
    return parsed === undefined
      ? Reply.unreadable
      : { _tag: "Processed", fingerprint: parsed.fingerprint, outcome: parsed.body }
  }
  if (!Array.isArray(reply)) return failed(reply)
  const [record, left, now] = reply as unknown as TimedRecord
  const parsed = parse(record)
  if (parsed === undefined) return Reply.unreadable
  const expiresIn = left < 0 ? Infinity : Number(left)
  return { _tag: "Held", fingerprint: parsed.fingerprint, age: Number(now) - sinceOf(record), expiresIn }
}

/** Reads one reply of the `read` script. */
export const toStored = (key: string, [record, left, now]: TimedRecord): StoredRecord | undefined => {
  if (Number(left) === -2) return undefined
  const expiresAt = left < 0 ? undefined : Number(now) + Number(left)
  const parsed = parse(record)
  if (parsed === undefined) return { key, state: "unreadable", expiresAt }
  const known = { key, since: sinceOf(record), expiresAt, fingerprint: parsed.fingerprint }
  return parsed.isClaim
    ? { ...known, state: "inFlight", holder: parsed.body }
    : { ...known, state: "processed", outcome: parsed.body }
}
