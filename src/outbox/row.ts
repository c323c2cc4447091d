import type { Encoded } from "./Publisher.js"

/** A message's columns, read as text so that the client's type parsers cannot change them. */
export interface Row {
  readonly seq: string
  readonly key_hash: string | null
  readonly failures: string
  readonly refusals: string
  readonly id: string
  readonly topic: string
  readonly source: string | null
  readonly ordering_key: string | null
  readonly correlation_id: string | null
  readonly causation_id: string | null
  readonly traceparent: string | null
  readonly payload: string
}

/** The select list of a `Row`. */
export const columns = `seq::text, key_hash::text, failures::text, refusals::text,
  id, topic, source, ordering_key, correlation_id, causation_id, traceparent, payload`

/** Puts the envelope's JSON together around the stored payload, which is never parsed. */
export const toEncoded = (row: Row): Encoded => {
  const message = {
    id: row.id,
    topic: row.topic,
    source: row.source ?? undefined,
    orderingKey: row.ordering_key ?? undefined,
    correlationId: row.correlation_id ?? undefined,
    causationId: row.causation_id ?? undefined,
    traceparent: row.traceparent ?? undefined,
    body: undefined as string | undefined
  }
  message.body = `${JSON.stringify(message).slice(0, -1)},"payload":${row.payload}}`
  return message as Encoded
}
