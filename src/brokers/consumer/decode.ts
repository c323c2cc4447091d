import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as ParseResult from "effect/ParseResult"
import * as Schema from "effect/Schema"
import * as Envelope from "../../Envelope.js"
import { decodeJson, type Parsed, parseJson } from "./integers.js"
import type { AnyOptions, Received } from "./options.js"
import type { AnyDelivery } from "./Transport.js"

export type AnyMessage = Received<unknown, unknown, string | undefined>

/** The message, or on the left why there is none. */
export type Decode = (
  delivery: Pick<AnyDelivery, "id" | "body" | "raw" | "isEnvelope" | "metadata">
) => Effect.Effect<Either.Either<AnyMessage, string>, never, unknown>

const utf8 = new TextDecoder("utf-8", { fatal: true })
const looksLikeEnvelope = Schema.is(Schema.Struct({ id: Schema.String, payload: Schema.Object }))

// The reason is logged, so it must not quote the payload.
const describe = (issue: ParseResult.ParseIssue): string => {
  const [first] = ParseResult.ArrayFormatter.formatIssueSync(issue)
  const at = first === undefined || first.path.length === 0 ? "" : ` at ${first.path.map(String).join(".")}`
  if (/^Expected .*\bnumber\b.*, actual -?\d+n$/.test(first?.message ?? "")) {
    return `The message has an integer${at} that a number would round. Read it with Schema.BigInt or Schema.String`
  }
  // Other messages, such as a transformation's `Unable to decode "..."`, can hold the value anywhere.
  const problem = /^(is missing$|Expected .*?(?=, actual ))/s.exec(first?.message ?? "")?.[0] ?? "is not valid"
  return `The message does not fit its Schema${at}: ${problem}`
}

/** Reads deliveries by their mark and the `format` option. A body's shape never decides: a payload can look like an envelope. */
export const decoder = ({ format = "json", payload }: AnyOptions, source: string): Decode => {
  if (!Schema.isSchema(payload)) throw new TypeError("payload must be a Schema")
  if (!["json", "envelope", "bytes"].includes(format))
    throw new TypeError('format must be "json", "envelope" or "bytes"')
  const decodePayload = decodeJson(payload)
  const decodeEnvelope = decodeJson(Envelope.schema(payload))

  return ({ body, id, isEnvelope = false, metadata, raw }) => {
    const parsed = parse(body, format === "bytes" && !isEnvelope)
    if (parsed === undefined) return Effect.succeed(Either.left("The message is not JSON in UTF-8"))
    if (isEnvelope || format === "envelope") {
      return Effect.match(decodeEnvelope(parsed), {
        onSuccess: (envelope) => Either.right({ traceparent: metadata?.traceparent, ...envelope, raw }),
        onFailure: (issue) => Either.left(describe(issue))
      })
    }
    return Effect.match(decodePayload(parsed), {
      // The spread comes last: V8 adds properties to a spread copy many times more slowly.
      onSuccess: (decoded) => Either.right({ payload: decoded, raw, id, source, ...metadata }),
      onFailure: (issue) =>
        Either.left(
          describe(issue) + (looksLikeEnvelope(parsed.value) ? '. If it is an envelope, set format: "envelope"' : "")
        )
    })
  }
}

const parse = (body: AnyDelivery["body"], asBytes: boolean): Parsed | undefined => {
  if (typeof body === "object" && body !== null && "value" in body) return body
  if (asBytes) return { value: typeof body === "string" ? Buffer.from(body) : body }
  try {
    return parseJson(typeof body === "string" ? body : utf8.decode(body))
  } catch {
    return undefined
  }
}
