import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import type * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { isUtf8 } from "node:buffer"
import { hash } from "node:crypto"
import type { MIMEType } from "node:util"
import { andThen } from "../compat/andThen.js"
import { canonicalForm } from "./canonicalForm.js"
import { canonicalJson } from "./canonicalJson.js"
import { partsFingerprint } from "./canonicalParts.js"
import { isJson, parseMediaType } from "./multipart.js"
import { inTurn, runAtOnce, runSteps, type Steps } from "./steps.js"
import { decodeUtf8, digest } from "./Text.js"

const origin = /^https?:\/\/[^/?]*/i
// `curl -d` calls anything a form.
const notAForm = /^\s*[{["<]/

/**
 * What makes a request this request: its method, full path, query, media type and body, less whatever clients vary
 * between attempts. A body that cannot be parsed without loss counts byte for byte. It is stored, so it can never change.
 */
export const fingerprintOf = (request: HttpServerRequest, body: Buffer): Effect.Effect<string> => {
  const head = `${request.method} ${target(request.originalUrl)}`
  if (body.length === 0) return Exit.succeed(head)
  const [mediaType, read] = readerFor(request.headers["content-type"] ?? "application/json", body)
  return andThen(inTurn(body.length, read), (content) => Exit.succeed(`${head} ${mediaType} ${content}`))
}

const anonymous = "anonymous "

/** What goes before a stored fingerprint: that `Authorization` was absent, present, or had just this value. */
export const prefixOf = ({ headers: { authorization } }: HttpServerRequest, mayBeRenewed: boolean): string => {
  if (authorization === undefined) return anonymous
  return mayBeRenewed ? "" : `${hash("sha256", authorization, "base64url")} `
}

/** The prefixes of the records that a request may replay. One that is authenticated already may replay any. */
export const prefixesOf = (request: HttpServerRequest, authenticated: boolean): Array<string> =>
  authenticated ? [anonymous, "", prefixOf(request, false)] : [anonymous]

const target = (originalUrl: string): string => {
  const url = originalUrl.startsWith("/") ? originalUrl : originalUrl.replace(origin, "")
  const mark = url.indexOf("?")
  if (mark === -1) return url
  const query = runAtOnce(canonicalForm(url.slice(mark))) ?? url.slice(mark + 1)
  return url.slice(0, query === "" ? mark : mark + 1) + query
}

const readerFor = (contentType: string, body: Buffer): [mediaType: string, read: () => Effect.Effect<string>] => {
  if (contentType === "application/json") return [contentType, () => runSteps(json(body))]
  const type = parseMediaType(contentType)
  if (type === undefined) return [contentType, () => runSteps(bytes(body))]
  if (type.type === "multipart") {
    const boundary = type.params.get("boundary")
    return [describe(type), () => (boundary ? partsFingerprint(body, type, boundary) : runSteps(bytes(body)))]
  }
  const read = isJson(type.essence) ? json : type.essence === "application/x-www-form-urlencoded" ? form : bytes
  return [describe(type), () => runSteps(read(body))]
}

const describe = (type: MIMEType): string => {
  const params = [...type.params].flatMap(([name, value]) => {
    if (name === "charset") return /^utf-?8$/i.test(value) ? [] : `;charset=${value.toLowerCase()}`
    return name === "boundary" ? [] : `;${name}=${JSON.stringify(value)}`
  })
  return type.essence + params.sort().join("")
}

function* bytes(body: Buffer): Steps<string> {
  return `bytes:${yield* digest(body)}`
}

function* json(body: Buffer): Steps<string> {
  const hasBom = body[0] === 0xef && body[1] === 0xbb && body[2] === 0xbf
  const value = isUtf8(body) ? yield* canonicalJson(yield* decodeUtf8(hasBom ? body.subarray(3) : body)) : undefined
  return value === undefined ? yield* bytes(body) : `json:${yield* digest(value)}`
}

function* form(body: Buffer): Steps<string> {
  const text = yield* decodeUtf8(body)
  if (notAForm.test(text)) return yield* json(body)
  const fields = yield* canonicalForm(text)
  return fields === undefined ? yield* bytes(body) : `form:${yield* digest(fields)}`
}
