import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as ParseResult from "effect/ParseResult"
import * as Schema from "effect/Schema"
import type * as Tracer from "effect/Tracer"
import { v7 as uuidV7 } from "uuid"
import type { Envelope, Metadata } from "../Envelope.js"
import { notJson } from "../core/json.js"
import { checkText } from "../core/text.js"
import type { Settings } from "./service.js"

/** A message to enqueue. Each text field is 1 to 1,024 bytes. */
export interface Message<Payload> extends Metadata {
  /** Where the message goes: a queue, a subject or a routing key. */
  readonly topic: string
  /** What the message says. */
  readonly payload: Payload
  /** Default: a fresh UUIDv7. Consumers drop a message whose `source` and `id` they have seen. */
  readonly id?: string | undefined
}

/** A message cannot be stored as it is. Nothing of that call was enqueued, and the transaction is still usable. */
export class InvalidMessage extends Schema.TaggedError<InvalidMessage>()("InvalidMessage", {
  /** The message's place in the call's list. */
  index: Schema.Number,
  message: Schema.String
}) {}

/** The envelopes of one call, and their rows as JSON arrays, one for each statement. */
interface Prepared<Payload> {
  readonly envelopes: ReadonlyArray<Envelope<Payload>>
  readonly chunks: ReadonlyArray<string>
}

const optionalFields = ["source", "orderingKey", "correlationId", "causationId", "traceparent"] as const
const chunkLength = 4 * 1024 * 1024

// Effect's own message would quote the payload.
const describeIssue = (issue: ParseResult.ParseIssue): string => {
  const [first] = ParseResult.ArrayFormatter.formatIssueSync(issue)
  return `the payload does not fit its Schema (${first?._tag} at ${["payload", ...(first?.path ?? [])].map(String).join(".")})`
}

const traceparentOf = ({ sampled, spanId, traceId }: Tracer.AnySpan): string | undefined => {
  const header = `00-${traceId}-${spanId}-${sampled ? "01" : "00"}`
  return /^00-[\da-f]{32}-[\da-f]{16}-/.test(header) ? header : undefined
}

const headOf = (message: Message<unknown>, defaults: Metadata): Omit<Envelope<unknown>, "payload"> => {
  const head: { id: string; topic: string } & { [Field in (typeof optionalFields)[number]]?: string } = {
    id: checkText("id", message.id ?? uuidV7()),
    topic: checkText("topic", message.topic)
  }
  for (const field of optionalFields) {
    const value = message[field] ?? defaults[field]
    if (value !== undefined) head[field] = checkText(field, value)
  }
  return head
}

const toChunks = (rows: ReadonlyArray<string>): ReadonlyArray<string> => {
  const chunks: Array<string> = []
  for (const row of rows) {
    const fitsLast = (chunks.at(-1)?.length ?? Infinity) + row.length <= chunkLength
    chunks.push(fitsLast ? `${chunks.pop()},${row}` : row)
  }
  return chunks.map((chunk) => `[${chunk}]`)
}

/** Checks and encodes every message before any is written, so that a bad one leaves none of its call behind. */
export const prepare = <A, I, R>(
  schema: Schema.Schema<A, I, R>,
  messages: ReadonlyArray<Message<A>>,
  { maxPayloadBytes, source }: Settings
): Effect.Effect<Prepared<A>, InvalidMessage, R> =>
  Effect.gen(function* () {
    const span = Option.getOrUndefined(yield* Effect.optionFromOptional(Effect.currentParentSpan))
    const defaults = { source, traceparent: span && traceparentOf(span) }
    const encode = ParseResult.encode(schema)
    const envelopes: Array<Envelope<A>> = []
    const rows: Array<string> = []
    for (const [index, message] of messages.entries()) {
      const invalid = (reason: string): InvalidMessage =>
        new InvalidMessage({ index, message: `Message ${index} cannot be enqueued: ${reason}` })
      const encoded = yield* Effect.mapError(encode(message.payload), (issue) => invalid(describeIssue(issue)))
      try {
        const head = headOf(message, defaults)
        const found = notJson(encoded)
        if (found !== undefined) throw new TypeError(`the payload's Schema must encode to JSON, but gave ${found}`)
        const payload = JSON.stringify(encoded)
        const bytes = Buffer.byteLength(payload)
        if (bytes > maxPayloadBytes) {
          throw new RangeError(`the payload is ${bytes} bytes, and maxPayloadBytes is ${maxPayloadBytes}`)
        }
        envelopes.push({ ...head, payload: message.payload })
        // The payload travels as a string: Postgres refuses to parse \u0000 and lone surrogates.
        rows.push(JSON.stringify({ head, payload }))
      } catch (error) {
        return yield* invalid(error instanceof Error ? error.message : String(error))
      }
    }
    return { envelopes, chunks: toChunks(rows) }
  })
