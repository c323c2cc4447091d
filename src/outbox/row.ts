import type { Encoded } from "./Publisher.js"

/** Puts the envelope together from a row's `head` and `payload`. The payload is never parsed. */
export const toEncoded = (head: string, payload: string): Encoded => {
  const message = JSON.parse(head) as Omit<Encoded, "body"> & { body: string }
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

/** A batch as four strings. The driver spends more on a row than the rest of the relay does, so it gets just one. */
export type Packed = Readonly<Record<"seqs" | "states" | "heads" | "payloads", string | null>>

// JSON text cannot hold this character raw.
const separator = "\u001e"

/** The select list that packs rows, in the order they come. Most rows have no state worth sending. */
export const pack = `
  string_agg(seq::text, ',') AS seqs, string_agg(head::text, chr(30)) AS heads, string_agg(payload, chr(30)) AS payloads,
  string_agg(
    CASE WHEN key_hash IS NULL AND failures = 0 THEN '' ELSE concat(failures, ' ', refusals, ' ', key_hash) END, ','
  ) AS states`

/** Reads the one result row of `pack`. */
export const unpack = ([packed]: ReadonlyArray<Packed>): ReadonlyArray<Row> => {
  const [heads = [], payloads = []] = [packed?.heads, packed?.payloads].map((texts) => texts?.split(separator))
  const states = packed?.states?.split(",") ?? []
  return (packed?.seqs?.split(",") ?? []).map((seq, index) => {
    const state = states[index] ? states[index].split(" ") : undefined
    return {
      seq,
      keyHash: state?.[2] || undefined,
      failures: Number(state?.[0] ?? 0),
      refusals: Number(state?.[1] ?? 0),
      message: toEncoded(heads[index] as string, payloads[index] as string)
    }
  })
}
