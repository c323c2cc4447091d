import { eachPiece, pieceLength, type Sliced, sortByName } from "./slices.js"

const maxFields = 100_000

/** What a decoder leaves of bytes that are not UTF-8. Two such texts may stand for different bytes. */
export const replacement = "\ufffd"

const needsNoEscape = /^[\w*.-]*$/
// A piece of a long name or value. It ends after a whole character, escaped or not.
const nextPiece = /(?:%[\da-fA-F]{2}(?:%[89abAB][\da-fA-F]){0,3}|[^]){1,4096}/guy
// Where a text has an escape, a stray "%" and a character past ASCII, `URLSearchParams` keeps only the low byte of each
// character. A text that is read in pieces must come out the same.
const lossyMix = [/%[\da-f]{2}/i, /%(?![\da-f]{2})/i, /[\u0080-\uffff]/]

type Part = readonly [decoded: string, encoded: string]

/**
 * A query or a form as `URLSearchParams` writes it, sorted by name; none if that would lose bytes, or past 100,000 fields.
 * The sort is stable, so the values of one name keep their order. Digests of this form are stored, so it can never change.
 */
export function* canonicalForm(text: string): Sliced<string | undefined> {
  const given = text.slice(Number(text.startsWith("?"))).split("&", maxFields + 1)
  if (given.length > maxFields) return undefined
  const fields: Array<readonly [name: string, written: string]> = []
  let unpaused = 0
  for (const field of given) {
    if (field === "") continue
    const mark = field.includes("=") ? field.indexOf("=") : field.length
    const [name, value] = [field.slice(0, mark), field.slice(mark + 1)]
    const left = name.length <= pieceLength ? shortPart(name) : yield* longPart(name)
    const right = value.length <= pieceLength ? shortPart(value) : yield* longPart(value)
    if (left === undefined || right === undefined) return undefined
    fields.push([left[0], `${left[1]}=${right[1]}`])
    if ((unpaused += field.length) < 1024) continue
    unpaused = 0
    yield
  }
  return (yield* sortByName(fields)).map(([, written]) => written).join("&")
}

const shortPart = (text: string): Part | undefined => {
  if (needsNoEscape.test(text)) return [text, text]
  const field = new URLSearchParams(`=${text}`)
  const decoded = field.get("")!
  return decoded.includes(replacement) ? undefined : [decoded, field.toString().slice(1)]
}

function* longPart(text: string): Sliced<Part | undefined> {
  let [decoded, encoded] = ["", ""]
  let unseen = lossyMix
  for (const [piece] of text.matchAll(nextPiece)) {
    unseen = unseen.filter((pattern) => !pattern.test(piece))
    if (unseen.length === 0) return yield* longPart(yield* lowBytes(text))
    const part = shortPart(piece)
    if (part === undefined) return undefined
    decoded += part[0]
    encoded += part[1]
    yield
  }
  return [decoded, encoded]
}

function* lowBytes(text: string): Sliced<string> {
  let escaped = ""
  yield* eachPiece(text, (piece) => {
    escaped += piece.replace(/[\u0080-\uffff]/g, (unit) => `%${unit.charCodeAt(0).toString(16).slice(-2)}`)
  })
  return escaped
}
