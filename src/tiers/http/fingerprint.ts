import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import type * as Multipart from "@effect/platform/Multipart"
import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Stream from "effect/Stream"
import { isUtf8 } from "node:buffer"
import { createHash, hash } from "node:crypto"
import type { MIMEType } from "node:util"
import { byName, canonicalJson, type Named } from "./canonicalJson.js"
import { parseMediaType, partsOf } from "./multipart.js"

// Past these, parsing would cost far more than the bytes do.
const maxFields = 100_000
const maxParts = 1000
// What a decoder leaves of bytes that are not UTF-8. Two such texts may stand for different bytes.
const replacement = "\ufffd"
const origin = /^https?:\/\/[^/?]*/i
// `curl -d` calls anything a form.
const notAForm = /^\s*[{["<]/

const digest = (content: string | Buffer): string => hash("sha256", content, "base64url")

/**
 * What makes a request this request: its method, full path, query, media type and body, less whatever clients vary
 * between attempts. A body that cannot be parsed without loss counts byte for byte. It is stored, so it can never change.
 */
export const fingerprintOf = (request: HttpServerRequest, body: Buffer): Effect.Effect<string> => {
  const head = `${request.method} ${target(request.originalUrl)}`
  if (body.length === 0) return Exit.succeed(head)
  const contentType = request.headers["content-type"] ?? "application/json"
  if (contentType === "application/json") return Exit.succeed(`${head} ${contentType} ${json(body)}`)
  const type = parseMediaType(contentType)
  if (type === undefined) return Exit.succeed(`${head} ${contentType} ${bytes(body)}`)
  const prefix = `${head} ${describe(type)} `
  if (type.type === "multipart") return Effect.map(multipart(body, type), (parts) => prefix + parts)
  const read = isJson(type.essence) ? json : type.essence === "application/x-www-form-urlencoded" ? form : bytes
  return Exit.succeed(prefix + read(body))
}

/**
 * Goes before the fingerprint, in case authentication sits inside the guard, where a replay would skip it. Without a
 * principal, only the same credentials show the same caller. With one a token may be renewed, but not left out.
 */
export const credentialsOf = ({ headers }: HttpServerRequest, hasPrincipal: boolean): string => {
  const { authorization } = headers
  if (authorization === undefined) return "anonymous "
  return hasPrincipal ? "" : `${digest(authorization)} `
}

const target = (originalUrl: string): string => {
  const url = originalUrl.startsWith("/") ? originalUrl : originalUrl.replace(origin, "")
  const mark = url.indexOf("?")
  if (mark === -1) return url
  const query = sortedFields(url.slice(mark)) ?? url.slice(mark + 1)
  return url.slice(0, query === "" ? mark : mark + 1) + query
}

const describe = (type: MIMEType): string => {
  const params = [...type.params].flatMap(([name, value]) => {
    if (name === "charset") return /^utf-?8$/i.test(value) ? [] : `;charset=${value.toLowerCase()}`
    return name === "boundary" ? [] : `;${name}=${JSON.stringify(value)}`
  })
  return type.essence + params.sort().join("")
}

const isJson = (essence: string): boolean => essence.endsWith("/json") || essence.endsWith("+json")

const bytes = (body: Buffer): string => `bytes:${digest(body)}`

const json = (body: Buffer): string => {
  const hasBom = body[0] === 0xef && body[1] === 0xbb && body[2] === 0xbf
  const value = isUtf8(body) ? canonicalJson(body.toString("utf8", hasBom ? 3 : 0)) : undefined
  return value === undefined ? bytes(body) : `json:${digest(value)}`
}

const form = (body: Buffer): string => {
  const text = body.toString()
  if (notAForm.test(text)) return json(body)
  const fields = count(body, "&", maxFields) < maxFields ? sortedFields(text) : undefined
  return fields === undefined ? bytes(body) : `form:${digest(fields)}`
}

// The sort is stable, so the values of one name keep their order.
const sortedFields = (text: string): string | undefined => {
  const fields = new URLSearchParams(text)
  fields.sort()
  const sorted = fields.toString()
  return sorted.includes(encodeURIComponent(replacement)) ? undefined : sorted
}

/** How often a text occurs, up to `most`. */
const count = (body: Buffer, text: string, most: number): number => {
  let found = 0
  for (let at = body.indexOf(text); at !== -1 && found < most; at = body.indexOf(text, at + text.length)) found++
  return found
}

const multipart = (body: Buffer, type: MIMEType): Effect.Effect<string> => {
  const boundary = type.params.get("boundary")
  if (!boundary) return Exit.succeed(bytes(body))
  // Latin-1 never gives U+0100, so it cannot be mistaken for content.
  const withoutBoundary = (): string => `split:${digest(body.toString("latin1").replaceAll(`--${boundary}`, "\u0100"))}`
  const expected = count(body, `--${boundary}`, maxParts + 2) - 1
  if (type.subtype !== "form-data" || expected > maxParts) return Effect.sync(withoutBoundary)
  return partsOf(body, String(type)).pipe(
    Stream.mapEffect(describePart),
    Stream.runCollect,
    // The application's own multipart settings must not change a fingerprint.
    Effect.mapInputContext((_context: Context.Context<never>) => Context.empty()),
    Effect.matchCause({
      onFailure: withoutBoundary,
      onSuccess: (chunk) => {
        const parts = Chunk.toArray(chunk).sort(byName)
        const text = JSON.stringify(parts)
        // The parser skips some malformed parts without a word.
        return parts.length !== expected || text.includes(replacement) ? withoutBoundary() : `parts:${digest(text)}`
      }
    })
  )
}

const describePart = (part: Multipart.Part): Effect.Effect<Named, Multipart.MultipartError> => {
  if (part._tag === "Field") {
    const value = isJson(part.contentType) ? canonicalJson(part.value) : undefined
    return Effect.succeed([part.key, part.contentType, value === undefined ? `text:${part.value}` : `json:${value}`])
  }
  return Effect.map(
    Stream.runFold(part.content, createHash("sha256"), (sum, chunk) => sum.update(chunk)),
    (sum) => [part.key, part.contentType, `file:${sum.digest("base64url")}`, part.name]
  )
}
