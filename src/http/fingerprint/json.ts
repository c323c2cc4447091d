import { endsInHighSurrogate, pieceLength, type Sliced, sortByName, type Text, TextWriter } from "./slices.js"

const maxDepth = 500
const maxValues = 1_000_000
// A longer exponent could not be added to exactly.
const maxExponentLength = 15

const numberToken = /(-?)(0|[1-9]\d*)(?:\.(\d+))?(?:[eE]([+-]?\d+))?/y

const [quote, backslash] = ['"'.charCodeAt(0), "\\".charCodeAt(0)]

export const isJson = (mediaType: string): boolean => mediaType.endsWith("/json") || mediaType.endsWith("+json")

/**
 * One spelling for each JSON value; none for text that is not JSON, nests deeper than 500 or holds over a million values.
 * `JSON.parse` cannot serve: it rounds numbers to doubles, drops repeated names and cannot pause. Digests of this form
 * are stored, so it can never change.
 */
export function* canonicalJson(text: string): Sliced<Text | undefined> {
  const reader = new Reader(text)
  try {
    const value = reader.shortValue() ?? (yield* reader.longValue(0))
    return reader.peek() === undefined ? value : undefined
  } catch (error) {
    if (error instanceof SyntaxError) return undefined
    throw error
  }
}

// A generator costs more than most values do, so those that need no pause are read by plain methods.
class Reader {
  readonly #text: string
  #at = 0
  #values = 0
  #pauseAt = pieceLength
  #escaped = false

  constructor(text: string) {
    this.#text = text
  }

  /** The next character that is not white space; none at the end. */
  peek(): string | undefined {
    const text = this.#text
    let at = this.#at
    let next = text.charCodeAt(at)
    while (next === 0x20 || next === 0x0a || next === 0x0d || next === 0x09) next = text.charCodeAt(++at)
    this.#at = at
    return text[at]
  }

  /** The next value, unless it is one for `longValue`. */
  shortValue(): string | undefined {
    if (++this.#values > maxValues) throw new SyntaxError()
    const first = this.peek()
    if (first === '"') return this.#shortString()
    if (first === "[" || first === "{") return undefined
    const literal = first === "t" ? "true" : first === "f" ? "false" : first === "n" ? "null" : undefined
    if (literal === undefined || !this.#text.startsWith(literal, this.#at)) return this.#number()
    this.#at += literal.length
    return literal
  }

  /** An array, an object or a long string. */
  longValue(depth: number): Sliced<Text> {
    const first = this.peek()
    if (first === '"') return this.#longString()
    if (depth === maxDepth) throw new SyntaxError()
    this.#at++
    return first === "[" ? this.#array(depth + 1) : this.#object(depth + 1)
  }

  #take(expected: string): boolean {
    if (this.peek() !== expected) return false
    this.#at++
    return true
  }

  #shouldPause(): boolean {
    if (this.#at < this.#pauseAt) return false
    this.#pauseAt = this.#at + pieceLength
    return true
  }

  *#array(depth: number): Sliced<Text> {
    if (this.#take("]")) return "[]"
    const items = new TextWriter()
    let before = "["
    do {
      items.add(before).add(this.shortValue() ?? (yield* this.longValue(depth)))
      before = ","
      if (this.#shouldPause()) yield
    } while (this.#take(","))
    if (!this.#take("]")) throw new SyntaxError()
    return items.add("]").text
  }

  // The sort is stable, so a repeated name keeps every value, in order.
  *#object(depth: number): Sliced<Text> {
    if (this.#take("}")) return "{}"
    const members: Array<readonly [name: string, value: Text]> = []
    do {
      if (this.peek() !== '"') throw new SyntaxError()
      const name = this.#shortString() ?? (yield* this.#longString())
      if (!this.#take(":")) throw new SyntaxError()
      members.push([name, this.shortValue() ?? (yield* this.longValue(depth))])
      if (this.#shouldPause()) yield
    } while (this.#take(","))
    if (!this.#take("}")) throw new SyntaxError()
    const sorted = yield* sortByName(members)
    const written = new TextWriter()
    for (let index = 0; index < sorted.length; index++) {
      const member = sorted[index]!
      written.add(`${index === 0 ? "{" : ","}${member[0]}:`).add(member[1])
      if (index % 256 === 255) yield
    }
    return written.add("}").text
  }

  /** Where a string's closing quote is; or where its next piece starts, which is never within an escape. */
  #endOfPiece(start: number): number {
    const text = this.#text
    const limit = start + pieceLength
    let end = start
    this.#escaped = false
    for (let next = text.charCodeAt(end); next !== quote && end < limit; next = text.charCodeAt(++end)) {
      if (!(next >= 0x20)) throw new SyntaxError()
      if (next !== backslash) continue
      this.#escaped = true
      end += text[end + 1] === "u" ? 5 : 1
    }
    return end
  }

  #shortString(): string | undefined {
    const end = this.#endOfPiece(this.#at + 1)
    if (this.#text.charCodeAt(end) !== quote) return undefined
    const token = this.#text.slice(this.#at, (this.#at = end + 1))
    return this.#escaped ? JSON.stringify(JSON.parse(token)) : token
  }

  *#longString(): Sliced<string> {
    let written = '"'
    // Half of a surrogate pair waits for the next piece, or it would be written as an escape.
    let half = ""
    for (this.#at++; this.#text.charCodeAt(this.#at) !== quote; yield) {
      const piece = this.#text.slice(this.#at, (this.#at = this.#endOfPiece(this.#at)))
      const value = half + (JSON.parse(`"${piece}"`) as string)
      half = endsInHighSurrogate(value, value.length) ? value.slice(-1) : ""
      written += JSON.stringify(value.slice(0, value.length - half.length)).slice(1, -1)
    }
    this.#at++
    return written + JSON.stringify(half).slice(1)
  }

  // Exactly, as its significant digits and a power of ten: 4200, 4200.0 and 4.2e3 are all 42e2.
  #number(): string {
    numberToken.lastIndex = this.#at
    const match = numberToken.exec(this.#text)
    if (match === null) throw new SyntaxError()
    this.#at = numberToken.lastIndex
    const fraction = match[3] ?? ""
    const exponent = match[4] ?? "0"
    if (exponent.length > maxExponentLength) return `~${match[0]}`
    const digits = match[2] + fraction
    let start = 0
    let end = digits.length
    while (digits[start] === "0") start++
    if (start === end) return "0"
    while (digits[end - 1] === "0") end--
    const power = Number(exponent) - fraction.length + digits.length - end
    return match[1] + digits.slice(start, end) + (power === 0 ? "" : `e${power}`)
  }
}
