import * as BigDecimal from "effect/BigDecimal"
import * as DateTime from "effect/DateTime"
import * as Duration from "effect/Duration"
import * as Either from "effect/Either"
import * as Equal from "effect/Equal"
import * as HashMap from "effect/HashMap"
import * as HashSet from "effect/HashSet"
import * as Option from "effect/Option"
import * as Redacted from "effect/Redacted"
import { hash } from "node:crypto"
import { types } from "node:util"
import { hiddenStateOf } from "./hiddenState.js"
import { besideContent, besideItems, type Field, inherited, lostInJson, unenumerated } from "./unlistedFields.js"

// Also what ends a cycle.
const maxDepth = 1000

/** 132 bits of the SHA-256 of the canonical form. It is stored, so the form can never change. */
export const digestOf = (input: unknown): string | undefined =>
  input === undefined || input === null ? undefined : hash("sha256", canonical(input), "base64url").slice(0, 22)

/** JSON with sorted properties, extended so that values which JSON would blur stay apart. docs/formats.md specifies it. */
export const canonical = (value: unknown, depth: number = 0): string => {
  switch (typeof value) {
    case "string":
      return quote(value)
    case "number":
    case "boolean":
    case "undefined":
      return String(value)
    case "bigint":
      return `${value}n`
    case "object":
      if (value === null) return "null"
      if (depth >= maxDepth) throw refusal(`a cycle, or more than ${maxDepth} levels`)
      if (Array.isArray(value) && isBare(value)) return sequence(value, depth + 1)
      return isPlain(value) ? properties(value, depth + 1) : instance(value, depth + 1)
    default:
      throw refusal(`a ${typeof value}`)
  }
}

const isPlain = (value: object): boolean => {
  const prototype: unknown = Object.getPrototypeOf(value)
  return prototype === Object.prototype || prototype === null
}

const isBare = (items: ReadonlyArray<unknown>): boolean =>
  Object.getPrototypeOf(items) === Array.prototype && Object.values(items).length === items.length

/** What a value holds beside its usual form. Most hold nothing, and then this adds nothing. */
const also = (fields: ReadonlyArray<Field>, depth: number): string =>
  fields.length === 0 ? "" : `+(${unordered(fields, depth)})`

const sequence = (items: Iterable<unknown>, depth: number): string => {
  let text = ""
  for (const item of items) text += text === "" ? canonical(item, depth) : `,${canonical(item, depth)}`
  return `[${text}]`
}

const properties = (value: object, depth: number): string => {
  const names = Object.keys(value)
  sortNames(names)
  let text = "{"
  for (const name of names) {
    const item = (value as Record<string, unknown>)[name]
    if (item !== undefined) text += `${text.length === 1 ? "" : ","}${quote(name)}:${canonical(item, depth)}`
  }
  return Reflect.ownKeys(value).length === names.length ? `${text}}` : `${text}}${also(unenumerated(value), depth)}`
}

// Most objects have a few properties, and for those Array.sort costs several times as much.
const sortNames = (names: Array<string>): void => {
  if (names.length > 16) return void names.sort()
  for (let index = 1; index < names.length; index++) {
    const name = names[index]!
    let place = index
    for (; place > 0 && names[place - 1]! > name; place--) names[place] = names[place - 1]!
    names[place] = name
  }
}

// oxlint-disable-next-line no-control-regex
const needsEscaping = /["\\\0-\x1f\ud800-\udfff]/

// The same text as JSON.stringify, which is slow to start.
const quote = (text: string): string => (needsEscaping.test(text) ? JSON.stringify(text) : `"${text}"`)

const unordered = (items: Iterable<unknown>, depth: number): string =>
  Array.from(items, (item) => canonical(item, depth))
    .sort()
    .join(",")

const instance = (value: object, depth: number): string => {
  const form = effectForm(value, depth) ?? builtInForm(value, depth)
  if (form !== undefined) return form
  // An iterator is left alone: reading it would use it up before the handler.
  if (Symbol.iterator in value && !("next" in value)) {
    return sequence(value as Iterable<unknown>, depth) + also(besideItems(value), depth)
  }
  if ("toJSON" in value && typeof value.toJSON === "function") {
    const json: unknown = value.toJSON()
    return `Json(${canonical(json, depth)})${also(lostInJson(value, json), depth)}`
  }
  refuseHiddenState(value)
  if (Object.keys(value).length === 0 && !Equal.isEqual(value)) {
    throw refusal(`a ${value.constructor?.name}, whose content cannot be read`)
  }
  return properties(value, depth) + also(inherited(value), depth)
}

const refuseHiddenState = (value: object): void => {
  const hidden = hiddenStateOf(value)
  if (hidden === undefined) return
  throw refusal(
    `a ${value.constructor.name}, whose ${hidden} cannot be read unless the class has a toJSON that gives it`
  )
}

// `types` knows values from another realm, as under Jest, and `instanceof` those behind a proxy, as in Vue.
const builtInForm = (value: object, depth: number): string | undefined => {
  if (types.isArrayBuffer(value)) return builtInForm(new Uint8Array(value), depth)
  if (types.isUint8Array(value)) {
    return `Bytes(${Buffer.from(value.buffer, value.byteOffset, value.byteLength).toString("base64")})`
  }
  if (value instanceof Error || types.isNativeError(value)) {
    // All that it hides is its name and message.
    if (!(value instanceof DOMException)) refuseHiddenState(value)
    const listed = Object.fromEntries(Object.entries(value))
    return `Error(${sequence([value.name, value.message, listed], depth)})${also(unenumerated(value), depth)}`
  }
  const content = contentOf(value, depth)
  if (content === undefined) return undefined
  refuseHiddenState(value)
  return content + also(besideContent(value), depth)
}

const contentOf = (value: object, depth: number): string | undefined => {
  if (Array.isArray(value)) return sequence(value, depth)
  if (value instanceof Date || types.isDate(value)) return `Date(${value.getTime()})`
  if (value instanceof Map || types.isMap(value)) return `Map(${unordered(value, depth)})`
  if (value instanceof Set || types.isSet(value)) return `Set(${unordered(value, depth)})`
  return types.isRegExp(value) ? `RegExp(${JSON.stringify(String(value))})` : undefined
}

const [mutableMap, mutableSet] = [Symbol.for("effect/MutableHashMap"), Symbol.for("effect/MutableHashSet")]

// Effect's own JSON forms hide secrets, blur what they hold, or may change with its next major.
const effectForm = (value: object, depth: number): string | undefined => {
  if (HashMap.isHashMap(value) || mutableMap in value) return `Map(${unordered(value as Iterable<unknown>, depth)})`
  if (HashSet.isHashSet(value) || mutableSet in value) return `Set(${unordered(value as Iterable<unknown>, depth)})`
  if (Redacted.isRedacted(value)) return `Redacted(${canonical(Redacted.value(value), depth)})`
  if (Option.isOption(value)) return Option.isSome(value) ? `Some(${canonical(value.value, depth)})` : "None"
  if (Either.isEither(value)) return `${value._tag}(${canonical(Either.merge(value), depth)})`
  if (Duration.isDuration(value)) return `Duration(${Option.getOrElse(Duration.toNanos(value), () => Infinity)})`
  if (DateTime.isDateTime(value)) {
    const zone = DateTime.isZoned(value) ? `,${JSON.stringify(DateTime.zoneToString(value.zone))}` : ""
    return `Date(${value.epochMillis}${zone})`
  }
  if (BigDecimal.isBigDecimal(value)) {
    const { scale, value: digits } = BigDecimal.normalize(value)
    return `Decimal(${digits}e${-scale})`
  }
  return undefined
}

const refusal = (what: string): TypeError =>
  new TypeError(`The fingerprint holds ${what}. Give the fingerprint option plain data, or null for none`)
