const maxDepth = 500
const maxValues = 1_000_000
// A longer exponent could not be added to exactly.
const maxExponentLength = 15

const numberToken = /(-?)(0|[1-9]\d*)(?:\.(\d+))?(?:[eE]([+-]?\d+))?/y
const literals = ["true", "false", "null"]

const code = (character: string): number => character.charCodeAt(0)
const [quote, backslash, comma, colon, zero] = [code('"'), code("\\"), code(","), code(":"), code("0")]
const [openArray, closeArray, openObject, closeObject] = [code("["), code("]"), code("{"), code("}")]

/**
 * One spelling for each JSON value; none for text that is not JSON, nests deeper than 500 or holds over a million values.
 * `JSON.parse` cannot serve: it rounds numbers to doubles and drops repeated names. Digests of this form are stored, so
 * it can never change.
 */
export const canonicalJson = (text: string): string | undefined => {
  const reader = new Reader(text)
  try {
    const value = reader.value(0)
    return Number.isNaN(reader.peek()) ? value : undefined
  } catch (error) {
    if (error instanceof SyntaxError) return undefined
    throw error
  }
}

export type Named = readonly [name: string, ...rest: Array<string>]

/** By UTF-16 code unit, which no locale changes. */
export const byName = (a: Named, b: Named): number => (a[0] < b[0] ? -1 : a[0] > b[0] ? 1 : 0)

class Reader {
  readonly #text: string
  #at = 0
  #values = 0

  constructor(text: string) {
    this.#text = text
  }

  /** The next character that is not white space; NaN at the end. */
  peek(): number {
    let next = this.#text.charCodeAt(this.#at)
    while (next === 0x20 || next === 0x0a || next === 0x0d || next === 0x09) next = this.#text.charCodeAt(++this.#at)
    return next
  }

  value(depth: number): string {
    if (++this.#values > maxValues) throw new SyntaxError()
    const first = this.peek()
    if (first === quote) return this.#string()
    if (first !== openArray && first !== openObject) return this.#number() ?? this.#literal()
    if (depth === maxDepth) throw new SyntaxError()
    this.#at++
    return first === openArray ? this.#array(depth + 1) : this.#object(depth + 1)
  }

  #take(expected: number): boolean {
    if (this.peek() !== expected) return false
    this.#at++
    return true
  }

  #expect(expected: number): void {
    if (!this.#take(expected)) throw new SyntaxError()
  }

  #array(depth: number): string {
    if (this.#take(closeArray)) return "[]"
    const items: Array<string> = []
    do items.push(this.value(depth))
    while (this.#take(comma))
    this.#expect(closeArray)
    return `[${join(items)}]`
  }

  // The sort is stable, so a repeated name keeps every value, in order.
  #object(depth: number): string {
    if (this.#take(closeObject)) return "{}"
    const members: Array<Named> = []
    do {
      if (this.peek() !== quote) throw new SyntaxError()
      const name = this.#string()
      this.#expect(colon)
      members.push([name, this.value(depth)])
    } while (this.#take(comma))
    this.#expect(closeObject)
    return `{${join(members.sort(byName).map((member) => `${member[0]}:${member[1]}`))}}`
  }

  #string(): string {
    const text = this.#text
    let end = this.#at + 1
    let escaped = false
    for (let next = text.charCodeAt(end); next !== quote; next = text.charCodeAt(++end)) {
      if (!(next >= 0x20)) throw new SyntaxError()
      if (next !== backslash) continue
      escaped = true
      end++
    }
    const token = text.slice(this.#at, (this.#at = end + 1))
    return escaped ? JSON.stringify(JSON.parse(token)) : token
  }

  // Exactly, as its significant digits and a power of ten: 4200, 4200.0 and 4.2e3 are all 42e2.
  #number(): string | undefined {
    numberToken.lastIndex = this.#at
    const match = numberToken.exec(this.#text)
    if (match === null) return undefined
    this.#at = numberToken.lastIndex
    const fraction = match[3] ?? ""
    const exponent = match[4] ?? "0"
    if (exponent.length > maxExponentLength) return `~${match[0]}`
    const digits = match[2] + fraction
    let start = 0
    let end = digits.length
    while (digits.charCodeAt(start) === zero) start++
    if (start === end) return "0"
    while (digits.charCodeAt(end - 1) === zero) end--
    const power = Number(exponent) - fraction.length + digits.length - end
    return match[1] + digits.slice(start, end) + (power === 0 ? "" : `e${power}`)
  }

  #literal(): string {
    const literal = literals.find((word) => this.#text.startsWith(word, this.#at))
    if (literal === undefined) throw new SyntaxError()
    this.#at += literal.length
    return literal
  }
}

// Array.join copies its items, which at every level would multiply the work by the depth. Adding strings only links
// them, but a link costs more than a short item, so runs of short items are copied all the same.
const join = (items: ReadonlyArray<string>): string => {
  if (items.length > 8 && items.every((item) => item.length < 256)) return items.join(",")
  let text = items[0]!
  for (let index = 1; index < items.length; index++) text += `,${items[index]}`
  return text
}
