import * as Multipasta from "multipasta"
import { createHash } from "node:crypto"
import { upToClosing } from "../../compat/multipart.js"
import { replacement } from "./form.js"
import { canonicalJson, isJson } from "./json.js"
import { digest, eachPiece, pieceBytes, type Sliced, sortByName, TextWriter } from "./slices.js"

// Past this, parsing would cost far more than the bytes do.
const maxParts = 1000

/** A field's content is its text, and a file's is its chunks. */
type Part = readonly [name: string, info: Multipasta.PartInfo, content: string | Array<Uint8Array>]

/** The digest of a multipart body, whatever its boundary. It is stored, so it can never change. */
export function* digestParts(body: Buffer, subtype: string, boundary: string): Sliced<string> {
  const expected = count(body, `--${boundary}`, maxParts + 2) - 1
  const parts = subtype === "form-data" && expected <= maxParts ? yield* parse(body, boundary) : undefined
  // The parser skips some malformed parts without an error.
  const described = parts?.length === expected ? yield* describe(parts) : undefined
  return described ?? (yield* withoutBoundary(body, `--${boundary}`))
}

/** How often a text occurs, up to `most`. */
const count = (body: Buffer, text: string, most: number): number => {
  let found = 0
  for (let at = body.indexOf(text); at !== -1 && found < most; at = body.indexOf(text, at + text.length)) found++
  return found
}

/** The parts of a body; none if it is malformed. */
function* parse(body: Buffer, boundary: string): Sliced<Array<Part> | undefined> {
  const parts: Array<Part> = []
  let isMalformed = false
  const parser = Multipasta.make({
    headers: { "content-type": `multipart/form-data; boundary="${boundary}"` },
    maxFieldSize: 10 << 20,
    isFile: (info) => !info.contentType.includes("application/json") && Multipasta.defaultIsFile(info),
    onField: (info, value) => parts.push([info.name, info, Multipasta.decodeField(info, value)]),
    onFile: (info) => {
      const chunks: Array<Uint8Array> = []
      parts.push([info.name, info, chunks])
      return (chunk) => chunk !== null && chunks.push(chunk)
    },
    onError: () => (isMalformed = true),
    onDone: () => {}
  })
  const delimiter = `\r\n--${boundary}`
  try {
    // Each piece ends with a delimiter, so the parser sees every part whole, just as if it had the body in one piece.
    for (let rest = upToClosing(body, boundary); rest.length > 0; yield) {
      const found = rest.indexOf(delimiter, pieceBytes)
      const end = found === -1 ? rest.length : found + delimiter.length
      parser.write(rest.subarray(0, end))
      rest = rest.subarray(end)
    }
    parser.end()
  } catch {
    return undefined
  }
  return isMalformed ? undefined : parts
}

/** Digests the JSON of a list of `[name, type, content, file name?]`; none if some of its text was not UTF-8. */
function* describe(parts: Array<Part>): Sliced<string | undefined> {
  const sum = createHash("sha256").update("[")
  let lossy = false
  const write = (text: string): void => {
    lossy ||= text.includes(replacement)
    sum.update(text)
  }
  for (const [index, [name, info, content]] of (yield* sortByName(parts)).entries()) {
    write(`${index === 0 ? "" : ","}[${JSON.stringify(name)},${JSON.stringify(info.contentType)},"`)
    if (typeof content === "string") {
      const json = isJson(info.contentType) ? yield* canonicalJson(content) : undefined
      write(json === undefined ? "text:" : "json:")
      yield* eachPiece(json ?? content, (piece) => write(JSON.stringify(piece).slice(1, -1)))
      write('"]')
    } else {
      write(`file:${yield* digest(Buffer.concat(content))}",${JSON.stringify(info.filename ?? name)}]`)
    }
    yield
  }
  return lossy ? undefined : `parts:${sum.update("]").digest("base64url")}`
}

function* withoutBoundary(body: Buffer, delimiter: string): Sliced<string> {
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
