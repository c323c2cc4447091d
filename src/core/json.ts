/** Names the first thing in a value that `JSON.stringify` would quietly change, such as a Map into {} or NaN into null. */
export const notJson = (value: unknown, at?: string | number, depth: number = 0): string | undefined => {
  if (typeof value === "string" || typeof value === "boolean" || value === null) return undefined
  if (typeof value === "number") return Number.isFinite(value) ? undefined : found(String(value), at)
  if (typeof value !== "object") return found(typeof value, at)
  if (depth > 1000) return "a circular structure, or more than 1,000 levels"
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length; index++) {
      const inner = notJson(value[index], index, depth + 1)
      if (inner !== undefined) return inner
    }
    return undefined
  }
  const prototype: unknown = Object.getPrototypeOf(value)
  if (prototype !== Object.prototype && prototype !== null) return found(value.constructor.name, at)
  for (const name in value) {
    const item = (value as Record<string, unknown>)[name]
    // An absent property and an undefined one decode alike.
    const inner = item === undefined ? undefined : notJson(item, name, depth + 1)
    if (inner !== undefined) return inner
  }
  return undefined
}

const found = (what: string, at: string | number | undefined): string =>
  at === undefined ? what : `${what} at "${at}"`

/** A deep copy of parsed JSON. Unlike `structuredClone`, it shares the strings. */
export const copyJson = (value: unknown): unknown => {
  if (typeof value !== "object" || value === null) return value
  if (Array.isArray(value)) return value.map(copyJson)
  const copy: Record<string, unknown> = { ...value }
  for (const name in copy) if (typeof copy[name] === "object") copy[name] = copyJson(copy[name])
  return copy
}
