import { type Operation, Reply, type StoredRecord } from "../../core/Backend.js"
import { failed } from "../../core/failure.js"

// A record is one string: "1|c|<since>|<owner>|<fingerprint>|<holder>" or "1|p|<since>|<owner>|<fingerprint>|<outcome>".
// The script writes the head, from the server's clock, and never looks past the owner.
const head = /^1\|[cp]\|\d{13}\|/
const ownerAt = 18

/** A record, the milliseconds it has left (-1: for ever, -2: absent) and the server's time. */
export type TimedRecord = readonly [record: string, left: number, now: string]

const packed = (operation: Operation): string => {
  if (operation._tag === "Release") return `-\0${operation.owner}|\0`
  const start = `${operation.owner}|${operation.fingerprint ?? ""}|`
  if (operation._tag === "Claim") return `${operation.ttl}\0${start}${operation.holder}\0`
  return `${operation.retention === Infinity ? "" : operation.retention}\0${start}${operation.outcome}\0`
}

/** The keys and arguments of the `apply` script, which takes claims first. */
export const toArguments = (operations: ReadonlyArray<Operation>): Array<string> => {
  const claimKeys: Array<string> = []
  const otherKeys: Array<string> = []
  let claims = ""
  let others = ""
  for (const operation of operations) {
    if (operation._tag === "Claim") {
      claimKeys.push(operation.key)
      claims += packed(operation)
    } else {
      otherKeys.push(operation.key)
      others += packed(operation)
    }
  }
  return [...claimKeys, ...otherKeys, String(claimKeys.length), claims + others]
}

/** Reads the `apply` script's result, back into the order of the operations. */
export const toReplies = (operations: ReadonlyArray<Operation>, result: ReadonlyArray<unknown>): Array<Reply> => {
  const items = (result[0] as string).split("\0")
  let claim = 0
  let other = operations.reduce((count, operation) => count + Number(operation._tag === "Claim"), 0)
  let aside = 1
  return operations.map((operation) => {
    const item = items[operation._tag === "Claim" ? claim++ : other++]
    if (item === "1") return Reply.accepted
    if (item === ">") return Reply.postponed
    return item === "0" ? Reply.taken : toReply(item === "+" ? result[aside++] : item)
  })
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

/** Reads the record that was in a claim's way. */
export const toReply = (reply: unknown): Reply => {
  const isProcessed = typeof reply === "string"
  if (!isProcessed && !Array.isArray(reply)) return failed(reply)
  const parsed = parse(isProcessed ? reply : reply[0])
  if (parsed === undefined) return Reply.unreadable
  if (isProcessed) return { _tag: "Processed", fingerprint: parsed.fingerprint, outcome: parsed.body }
  const [record, left, now] = reply as unknown as TimedRecord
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
