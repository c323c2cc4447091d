import type { Encoded } from "./Publisher.js"

/** Puts the envelope together from a row's `head` and `payload`. The payload is never parsed. */
export const toEncoded = (head: string, payload: string, dedupeId?: string): Encoded => {
  const message = JSON.parse(head) as { -readonly [Field in keyof Encoded]: Encoded[Field] }
  if (dedupeId !== undefined) message.dedupeId = dedupeId
  message.body = `${head.slice(0, head.lastIndexOf("}"))},"payload":${payload}}`
  return message
}

/** A claimed message. */
export interface Row {
  readonly seq: string
  readonly keyHash: string | undefined
  readonly failures: number
  readonly refusals: number
  readonly message: Encoded
}

/** A batch as five strings. The driver spends more on a row than the rest of the relay does, so it gets just one. */
export type Packed = Readonly<Record<"seqs" | "times" | "states" | "heads" | "payloads", string | null>>

// JSON text cannot hold this character raw.
const separator = "\u001e"

/**
 * The select list that packs rows, in the order they come. Most rows have no state worth sending. Times travel in their
 * binary form, which no session setting changes.
 */
export const pack = `
  string_agg(seq::text, ',') AS seqs, string_agg(head::text, chr(30)) AS heads, string_agg(payload, chr(30)) AS payloads,
  encode(string_agg(timestamptz_send(enqueued_at), ''), 'hex') AS times,
  string_agg(
    CASE WHEN key_hash IS NULL AND failures = 0 THEN '' ELSE concat(failures, ' ', refusals, ' ', key_hash) END, ','
  ) AS states`

const digitsPerTime = 16

/** Reads the one result row of `pack`. */
export const unpack = ([packed]: ReadonlyArray<Packed>): ReadonlyArray<Row> => {
  const [heads = [], payloads = []] = [packed?.heads, packed?.payloads].map((texts) => texts?.split(separator))
  const states = packed?.states?.split(",") ?? []
  return (packed?.seqs?.split(",") ?? []).map((seq, index) => {
    const state = states[index] ? states[index].split(" ") : undefined
    // Every table counts `seq` from 1, so the microsecond of the enqueue tells their rows apart.
    const dedupeId = `${seq}-${packed?.times?.slice(index * digitsPerTime, (index + 1) * digitsPerTime)}`
    return {
      seq,
      keyHash: state?.[2] || undefined,
      failures: Number(state?.[0] ?? 0),
      refusals: Number(state?.[1] ?? 0),
      message: toEncoded(heads[index] as string, payloads[index] as string, dedupeId)
    }
  })
}
