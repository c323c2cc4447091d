import type * as Multipart from "@effect/platform/Multipart"
import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import { createHash } from "node:crypto"
import type { MIMEType } from "node:util"
import { replacement } from "./canonicalForm.js"
import { canonicalJson } from "./canonicalJson.js"
import { isJson, partsOf } from "./multipart.js"
import { pause, runSteps, sortByName, type Steps } from "./steps.js"
import { digest, eachPiece, TextWriter } from "./Text.js"

// Past this, parsing would cost far more than the bytes do.
const maxParts = 1000
const feedBytes = 1 << 18

type Part = readonly [name: string, part: Multipart.Part, content: Uint8Array | string]

/** The fingerprint of a multipart body, whatever its boundary. It is stored, so it can never change. */
export const partsFingerprint = (body: Buffer, type: MIMEType, boundary: string): Effect.Effect<string> => {
  const withoutBoundary = (): Effect.Effect<string> => runSteps(split(body, `--${boundary}`))
  const expected = count(body, `--${boundary}`, maxParts + 2) - 1
  if (type.subtype !== "form-data" || expected > maxParts) return withoutBoundary()
  return partsOf(body, String(type), (bytes) => inPieces(bytes, `\r\n--${boundary}`)).pipe(
    Stream.mapEffect(withContent),
    Stream.runCollect,
    // The application's own multipart settings must not change a fingerprint.
    Effect.mapInputContext((_context: Context.Context<never>) => Context.empty()),
    Effect.matchCauseEffect({
      onFailure: withoutBoundary,
      // The parser skips some malformed parts without a word.
      onSuccess: (parts) =>
        parts.length === expected
          ? Effect.flatMap(runSteps(describe(Chunk.toArray(parts))), (described) =>
              described === undefined ? withoutBoundary() : Effect.succeed(described)
            )
          : withoutBoundary()
    })
  )
}

/** How often a text occurs, up to `most`. */
const count = (body: Buffer, text: string, most: number): number => {
  let found = 0
  for (let at = body.indexOf(text); at !== -1 && found < most; at = body.indexOf(text, at + text.length)) found++
  return found
}

// Each piece ends with a delimiter, so the parser sees every part whole, just as if it had the body in one piece.
const inPieces = (bytes: Buffer, delimiter: string): Stream.Stream<Uint8Array> => {
  const found = bytes.indexOf(delimiter, feedBytes)
  if (found === -1) return Stream.succeed(bytes)
  const end = found + delimiter.length
  const rest = Stream.unwrap(Effect.map(pause, () => inPieces(bytes.subarray(end), delimiter)))
  return Stream.concat(Stream.succeed(bytes.subarray(0, end)), rest)
}

const withContent = (part: Multipart.Part): Effect.Effect<Part, Multipart.MultipartError> =>
  part._tag === "Field"
    ? Effect.succeed([part.key, part, part.value])
    : Effect.map(Stream.runCollect(part.content), (chunks) => [part.key, part, Buffer.concat(Chunk.toArray(chunks))])

/** Digests the JSON of a list of `[name, type, content, file name?]`; none if some of its text was not UTF-8. */
function* describe(parts: Array<Part>): Steps<string | undefined> {
  const sum = createHash("sha256").update("[")
  let lossy = false
  const write = (text: string): void => {
    lossy ||= text.includes(replacement)
    sum.update(text)
  }
  for (const [index, [name, part, content]] of (yield* sortByName(parts)).entries()) {
    write(`${index === 0 ? "" : ","}[${JSON.stringify(name)},${JSON.stringify(part.contentType)},"`)
    if (typeof content === "string") {
      const json = isJson(part.contentType) ? yield* canonicalJson(content) : undefined
      write(json === undefined ? "text:" : "json:")
      yield* eachPiece(json ?? content, (piece) => write(JSON.stringify(piece).slice(1, -1)))
    } else {
      write(`file:${yield* digest(content)}`)
    }
    write(part._tag === "File" ? `",${JSON.stringify(part.name)}]` : '"]')
    yield
  }
  return lossy ? undefined : `parts:${sum.update("]").digest("base64url")}`
}

function* split(body: Buffer, delimiter: string): Steps<string> {
  const text = body.toString("latin1")
  const written = new TextWriter()
  let start = 0
  for (let at = text.indexOf(delimiter), found = 1; at !== -1; at = text.indexOf(delimiter, start), found++) {
    // Latin-1 never gives U+0100, so it cannot be mistaken for content.
    written.add(text.slice(start, at)).add("\u0100")
    start = at + delimiter.length
    if (found % 1024 === 0) yield
  }
  return `split:${yield* digest(written.add(text.slice(start)).text)}`
}
