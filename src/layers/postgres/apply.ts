import type { Row } from "../../compat/postgres.js"
import { type Claim, maxReplyBytes, type Operation, Reply } from "../../core/Backend.js"

// The owner of a claim that only reads. No real owner has this name.
const reader = "?"

/** A claim that takes nothing. It is answered with the key's record, or as locked if there is none. */
export const readOf = (key: string): Claim => ({
  _tag: "Claim",
  key,
  owner: reader,
  holder: "",
  fingerprint: undefined,
  ttl: 0
})

/** The arguments of the `apply` function, a column for each field. */
export const columnsOf = (operations: ReadonlyArray<Operation>): Array<Array<string | number | null>> => {
  const columns: ReturnType<typeof columnsOf> = [[], [], [], [], [], []]
  const [kinds, keys, owners, fingerprints, bodies, lifetimes] = columns
  // One statement cannot write a row twice, so a key's later operations only read.
  const seen = new Set<string>()
  for (const operation of operations) {
    const onlyReads = operation.owner === reader || seen.size === seen.add(operation.key).size
    const isClaim = operation._tag === "Claim"
    const isConfirm = operation._tag === "Confirm"
    kinds!.push(onlyReads ? "-" : isClaim ? "c" : isConfirm ? "p" : "r")
    keys!.push(operation.key)
    owners!.push(operation.owner)
    fingerprints!.push(isClaim || isConfirm ? (operation.fingerprint ?? null) : null)
    bodies!.push(isClaim ? operation.holder : isConfirm ? operation.outcome : null)
    lifetimes!.push(isClaim ? operation.ttl : isConfirm && operation.retention < Infinity ? operation.retention : null)
  }
  return columns
}

/** Selects from `lines`, a set of them. Once the reply is full, each long line only says that it is postponed. */
export const withinReplyLimit = (lines: string): string => `SELECT CASE
    WHEN octet_length(line) > 1024 AND sum(octet_length(line)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(line) > ${maxReplyBytes}
    THEN split_part(line, '|', 1) || '|>|||' ELSE line
  END AS line FROM ${lines} AS lines (line)`

/** Reads the function's lines, one in each row. An operation without one was accepted. */
export const toReplies = (operations: ReadonlyArray<Operation>, rows: ReadonlyArray<Row>): Array<Reply> => {
  const replies = operations.map((): Reply => Reply.accepted)
  for (const row of rows) {
    const index = parseInt(row[0]!) - 1
    replies[index] = toReply(operations[index]!, row[0]!)
  }
  return replies
}

const toReply = (operation: Operation, line: string): Reply => {
  const stateAt = line.indexOf("|") + 1
  const fingerprintAt = line.indexOf("|", stateAt + 2) + 1
  const restAt = line.indexOf("|", fingerprintAt) + 1
  const state = line[stateAt]
  const isOwn = line.slice(stateAt + 2, fingerprintAt - 1) === operation.owner
  const fingerprint = line.slice(fingerprintAt, restAt - 1) || undefined
  if (state === ">") return Reply.postponed
  // The owner's own claim is a row that the operation should have changed. If it did not, the row was locked.
  const isOwnClaim = state === "c" && isOwn
  if (operation._tag === "Release") return isOwnClaim ? Reply.locked : Reply.accepted
  if (state === "-") return Reply.locked
  if (operation._tag === "Confirm") return isOwnClaim ? Reply.locked : isOwn ? Reply.accepted : Reply.taken
  if (state === "p") return { _tag: "Processed", fingerprint, outcome: line.slice(restAt) }
  if (state !== "c") return Reply.unreadable
  const [age, expiresIn] = line.slice(restAt).split("|").map(Number) as [number, number]
  if (!isOwn) return { _tag: "Held", fingerprint, age, expiresIn }
  return expiresIn >= operation.ttl ? Reply.accepted : Reply.locked
}
