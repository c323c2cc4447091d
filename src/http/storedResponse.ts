import { identity } from "effect/Function"
import * as Schema from "effect/Schema"
import { isUtf8 } from "node:buffer"
import { rememberLast } from "../core/rememberLast.js"
import type { Entry } from "../Storage.js"
import type { Headers, PlainResponse } from "./Exchange.js"

/** A body as it is stored: as text where that loses nothing. With neither field there is no body. */
export interface StoredBody {
  readonly text?: string | undefined
  readonly base64?: string | undefined
}

/** A stored response's body, or what became of it. */
export interface KeptBody extends StoredBody {
  /** The id of the record that holds a streamed body, once it has ended. */
  readonly streamed?: string | undefined
  /** The body was not kept. */
  readonly dropped?: true | undefined
}

/** A response as it is stored. Later versions must read what this one wrote. */
export interface StoredResponse extends KeptBody {
  readonly status: number
  readonly statusText?: string | undefined
  readonly headers: Headers
  /** What a retry must show to get this response: the names of the request's credentials, and one digest of their values. */
  readonly credentials?: { readonly names: ReadonlyArray<string>; readonly digest: string } | undefined
}

export type StoredCredentials = StoredResponse["credentials"]

const bodyFields = { text: Schema.optional(Schema.String), base64: Schema.optional(Schema.String) }

export const StoredBody: Schema.Schema<StoredBody> = Schema.Struct(bodyFields)

export const StoredResponse: Schema.Schema<StoredResponse> = Schema.Struct({
  status: Schema.Number,
  statusText: Schema.optional(Schema.String),
  headers: Schema.Record({ key: Schema.String, value: Schema.String }),
  ...bodyFields,
  streamed: Schema.optional(Schema.String),
  dropped: Schema.optional(Schema.Literal(true)),
  credentials: Schema.optional(Schema.Struct({ names: Schema.Array(Schema.String), digest: Schema.String }))
})

export const isStoredResponse: (value: unknown) => value is StoredResponse = Schema.is(StoredResponse)

/** What a record holds, as a result or a final error, if it fits the Schema. */
export const valueIn = <A>(schema: Schema.Schema<A>, entry: Entry | undefined): A | undefined => {
  const value = entry?.outcome !== undefined && "value" in entry.outcome ? entry.outcome.value : undefined
  return Schema.is(schema)(value) ? value : undefined
}

// These belong to one connection, or to a proxy on it (RFC 9110, 7.6.1).
const hopByHop = ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"]
const forProxies = ["proxy-authenticate", "proxy-authorization", "proxy-connection"]
// Cookies are for the first caller alone, and the length follows from the body.
const notKept = new Set([...hopByHop, ...forProxies, "set-cookie", "content-length"])

// JSON spends six bytes on each of these, where base64 spends less than two.
// oxlint-disable-next-line no-control-regex
const controls = /[\0-\x08\x0e-\x1f]/

export const storeBody = (bytes: Uint8Array): StoredBody => {
  const buffer = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)
  const text = isUtf8(buffer) ? buffer.toString() : undefined
  return text === undefined || controls.test(text) ? { base64: buffer.toString("base64") } : { text }
}

export const store = (response: PlainResponse, body: KeptBody, credentials?: StoredCredentials): StoredResponse => {
  const { status, statusText } = response
  const perConnection = response.headers["connection"]?.split(",").map((name) => name.trim().toLowerCase())
  const headers: Record<string, string> = {}
  for (const given in response.headers) {
    const name = given.toLowerCase()
    if (!notKept.has(name) && !perConnection?.includes(name)) headers[name] = String(response.headers[given])
  }
  const rest = credentials === undefined ? body : { ...body, credentials }
  return statusText === undefined ? { status, headers, ...rest } : { status, statusText, headers, ...rest }
}

// In a burst of retries, the sockets all send from one buffer.
const fromText = rememberLast((text) => Buffer.from(text), identity)
const fromBase64 = rememberLast((text) => Buffer.from(text, "base64"), identity)

export const restore = (stored: StoredResponse, { base64, text }: StoredBody): PlainResponse => ({
  status: stored.status,
  statusText: stored.statusText,
  headers: { ...stored.headers, "idempotent-replayed": "true" },
  body: text !== undefined ? fromText(text) : base64 !== undefined ? fromBase64(base64) : undefined
})
