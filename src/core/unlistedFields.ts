import * as Predicate from "effect/Predicate"

export type Field = readonly [name: string, value: unknown]

const isData = ([, value]: Field): boolean =>
  value !== undefined && typeof value !== "function" && typeof value !== "symbol"

// By convention these hold caches and bookkeeping.
const isBookkeeping = (name: string): boolean => /^[_$]|^(length|size)$/.test(name)

/**
 * Own properties that `Object.keys` leaves out, less the symbols that Effect and MobX add. An object that is not
 * enumerable is taken for a link, as to a parent, unless it is an error's cause.
 */
export const unenumerated = (value: object): Array<Field> =>
  Reflect.ownKeys(value)
    .filter((key) => {
      if (typeof key === "symbol") return !/^(@?effect\/|mobx )/.test(key.description ?? "")
      const { enumerable, value: item } = Object.getOwnPropertyDescriptor(value, key)!
      if (enumerable || isBookkeeping(key) || /^(stack|message|name)$/.test(key)) return false
      return key === "cause" || key === "errors" || (item !== undefined && typeof item !== "object")
    })
    .map((key): Field => [String(key), Reflect.get(value, key)])
    .filter(isData)

/** What `Object.create(defaults)` takes from its defaults. A class, an Effect type and a protobuf-es message inherit no data. */
export const inherited = (value: object): Array<Field> => {
  if (Object.hasOwn(Object.getPrototypeOf(value), "constructor") || "pipe" in value || "$typeName" in value) return []
  const fields: Array<Field> = []
  for (const name in value) if (!Object.hasOwn(value, name)) fields.push([name, Reflect.get(value, name)])
  return fields.filter(isData)
}

/** Properties that were put on an array, a Map, a Date or the like, beside its content. */
export const besideContent = (value: object): Array<Field> =>
  Object.entries(value).filter((field) => !/^\d+$/.test(field[0]) && isData(field))

/** An iterable's own fields, less the one collection, or the nodes, that it presumably iterates over. */
export const besideItems = (value: object): Array<Field> => {
  if ("pipe" in value || ArrayBuffer.isView(value)) return []
  const fields = besideContent(value).filter(
    ([name]) => !isBookkeeping(name) && !/^(head|tail|root|first|last)$/.test(name)
  )
  const collections = fields.filter(([, item]) => typeof item === "object" && Predicate.isIterable(item))
  return collections.length === 1 ? fields.filter((field) => field !== collections[0]) : fields
}

/** Where `toJSON` gives an instance's own fields but drops or masks some, as it may a password: those fields. */
export const lostInJson = (value: object, json: unknown): Array<Field> => {
  if (!Predicate.isRecord(json) || !Object.keys(json).every((name) => Object.hasOwn(value, name))) return []
  return besideContent(value).filter(([name, item]) => {
    if (typeof item === "object" || isBookkeeping(name)) return false
    return json[name] === undefined || (typeof json[name] === typeof item && !Object.is(json[name], item))
  })
}
