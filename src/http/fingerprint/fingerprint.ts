import type * as Effect from "effect/Effect"
import { isUtf8 } from "node:buffer"
import type { MIMEType } from "node:util"
import { parseMediaType } from "../../compat/multipart.js"
import type { PlainRequest } from "../Exchange.js"
import { canonicalForm } from "./form.js"
import { canonicalJson, isJson } from "./json.js"
import { digestParts } from "./multipart.js"
import { decodeUtf8, digest, runInSlices, type Sliced } from "./slices.js"

const origin = /^https?:\/\/[^/?]*/i
// `curl -d` calls anything a form.
const notAForm = /^\s*[{["<]/

/**
 * What makes a request this request: its method, full path, query, media type and body, less whatever clients vary
 * between attempts. A body that cannot be parsed without loss counts byte for byte. It is stored, so it can never change.
 */
export const fingerprintOf = (request: PlainRequest, body: Buffer): Effect.Effect<string> =>
  runInSlices(fingerprint(request, body), body.length)

function* fingerprint({ headers, method, url }: PlainRequest, body: Buffer): Sliced<string> {
  const target = url.startsWith("/") ? url : url.replace(origin, "")
  const head = `${method} ${target.includes("?") ? yield* withCanonicalQuery(target) : target}`
  if (body.length === 0) return head
  const contentType = headers["content-type"] ?? "application/json"
  if (contentType === "application/json") return `${head} ${contentType} ${yield* json(body)}`
  const type = parseMediaType(contentType)
  if (type === undefined) return `${head} ${contentType} ${yield* bytes(body)}`
  return `${head} ${describe(type)} ${yield* content(body, type)}`
}

function* withCanonicalQuery(target: string): Sliced<string> {
  const mark = target.indexOf("?")
  const query = (yield* canonicalForm(target.slice(mark))) ?? target.slice(mark + 1)
  return target.slice(0, query === "" ? mark : mark + 1) + query
}

const content = (body: Buffer, { essence, params, subtype, type }: MIMEType): Sliced<string> => {
  const boundary = params.get("boundary")
  if (type === "multipart") return boundary ? digestParts(body, subtype, boundary) : bytes(body)
  return isJson(essence) ? json(body) : essence === "application/x-www-form-urlencoded" ? form(body) : bytes(body)
}

const describe = (type: MIMEType): string => {
  const params = [...type.params].flatMap(([name, value]) => {
    if (name === "charset") return /^utf-?8$/i.test(value) ? [] : `;charset=${value.toLowerCase()}`
    return name === "boundary" ? [] : `;${name}=${JSON.stringify(value)}`
  })
  return type.essence + params.sort().join("")
}

function* bytes(body: Buffer): Sliced<string> {
  return `bytes:${yield* digest(body)}`
}

function* json(body: Buffer): Sliced<string> {
  const hasBom = body[0] === 0xef && body[1] === 0xbb && body[2] === 0xbf
  const value = isUtf8(body) ? yield* canonicalJson(yield* decodeUtf8(hasBom ? body.subarray(3) : body)) : undefined
  return value === undefined ? yield* bytes(body) : `json:${yield* digest(value)}`
}

function* form(body: Buffer): Sliced<string> {
  const text = yield* decodeUtf8(body)
  if (notAForm.test(text)) return yield* json(body)
  const fields = yield* canonicalForm(text)
  return fields === undefined ? yield* bytes(body) : `form:${yield* digest(fields)}`
}
