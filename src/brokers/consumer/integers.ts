import * as Effect from "effect/Effect"
import * as ParseResult from "effect/ParseResult"
import type { Schema } from "effect/Schema"
import * as AST from "effect/SchemaAST"
import { parse as parseLosslessly } from "lossless-json"

/** A JSON value in which no integer was rounded: one that a number cannot hold is a bigint. */
export interface Parsed {
  readonly value: unknown
  /** The digits of each integer beyond the safe range, by its value. */
  readonly digits?: ReadonlyMap<unknown, string>
}

type Digits = Parsed["digits"]
type ParseIssue = ParseResult.ParseIssue

// The safe range ends at 16 digits. Digits after a quote, a letter or a decimal point do not start a number.
// V8 searches for this several times faster than for `\d{16}`.
const longInteger = /(?:^|[\s,:[-])\d\d\d\d\d\d\d\d\d\d\d\d\d\d\d\d/

/** False if `JSON.parse` is sure to round no integer in this text. */
export const mayRound = (json: string): boolean => longInteger.test(json)

/** Like `JSON.parse`, which on Node 20 gives no way to see a number's own digits. */
export const parseJson = (json: string): Parsed => {
  if (!mayRound(json)) return { value: JSON.parse(json) }
  const digits = new Map<unknown, string>()
  const parseNumber = (text: string): number | bigint => {
    const number = Number(text)
    const integer = Number.isSafeInteger(number) ? undefined : /^(-?\d+)(?:\.0+)?$/.exec(text)?.[1]
    if (integer === undefined) return number
    // A large number that JavaScript wrote prints the same again, and stays a number.
    const value = String(number) === integer ? number : BigInt(integer)
    digits.set(value, integer)
    return value
  }
  return { value: parseLosslessly(json, null, { parseNumber, onDuplicateKey: ({ newValue }) => newValue }), digits }
}

/** What to put in place of a value of the wrong type, if anything. `becomes` has the types it is transformed into. */
const refit = ({ actual, ast: wanted }: ParseResult.Type, digits: Digits, becomes: Array<AST.AST>): unknown => {
  const long = digits?.get(actual)
  const text = long ?? (Number.isSafeInteger(actual) ? String(actual) : undefined)
  if (text !== undefined && AST.isBigIntKeyword(wanted)) return BigInt(text)
  // NumberFromString would round it after all.
  if (!AST.isStringKeyword(wanted) || becomes.some(AST.isNumberKeyword)) return undefined
  return becomes.some(AST.isBigIntKeyword) ? text : long
}

/** Replaces, in place, each value that `issue` finds to be of the wrong type. */
const mend = (issue: ParseIssue, put: (value: unknown) => void, digits: Digits, becomes: Array<AST.AST> = []): void => {
  switch (issue._tag) {
    case "Composite":
      for (const each of [issue.issues].flat()) mend(each, put, digits, becomes)
      return
    case "Pointer":
      return mend(issue.issue, (value) => Reflect.set(Object(issue.actual), issue.path as PropertyKey, value), digits)
    case "Refinement":
      return mend(issue.issue, put, digits, becomes)
    case "Transformation":
      return mend(issue.issue, put, digits, [...becomes, AST.encodedAST(AST.typeAST(issue.ast.to))])
    case "Type": {
      const value = refit(issue, digits, becomes)
      if (value !== undefined) put(value)
    }
  }
}

/**
 * Decodes JSON, and gives an integer to a Schema that wants a bigint, or a long one to a Schema that wants a string.
 * The first try's issues say where those are, so a message that fits as it is costs nothing more.
 */
export const decodeJson = <A, I, R>(schema: Schema<A, I, R>): ((parsed: Parsed) => Effect.Effect<A, ParseIssue, R>) => {
  const decode = ParseResult.decodeUnknown(schema)

  const decodeRefitted = ({ digits, value }: Parsed): Effect.Effect<A, ParseIssue, R> => {
    // The value may be a BullMQ job's own data.
    let copy = structuredClone(value)
    return Effect.catchAll(decode(copy, { errors: "all" }), (issue) => {
      mend(issue, (root) => (copy = root), digits)
      return decode(copy)
    })
  }

  return (parsed) => ParseResult.orElse(decode(parsed.value), () => decodeRefitted(parsed))
}
