interface ClassFacts {
  readonly privateField: string | undefined
  readonly getters: ReadonlyArray<string>
}

const none: ClassFacts = { privateField: undefined, getters: [] }
const known = new WeakMap<object, ClassFacts>()

// The last two are what TypeScript, esbuild and Babel make of a private field for older targets.
const fieldUse =
  /\.(#[\p{ID_Continue}$]+)|_privateGet\(this, *(\w+)|_classPrivateFieldGet\d?\((?:this, *)?(\w+)(?![^)]*"m")/gu

/** No reflection reaches a private field, so the class's source is the only sign of one. */
const privateFieldIn = (source: string): string | undefined => {
  for (const [, field, ...compiled] of source.matchAll(fieldUse)) {
    if (field === undefined) return compiled.join("")
    const name = field.replaceAll("$", "\\$")
    const isStaticOrMethod = new RegExp(`static +${name}(?![\\w$])|(?<!\\.)${name} *\\(`).test(source)
    if (!isStaticOrMethod) return field
  }
  return undefined
}

// Only a getter that looks its instance up somewhere, as in a WeakMap, is tried. Others may act: an ORM's runs a query.
const looksUp = (getter: () => unknown): boolean => {
  const source = Function.prototype.toString.call(getter)
  return source.includes(".get(this)") || (/\(this[,)]/.test(source) && !/this[.[]/.test(source))
}

const factsOf = (prototype: object | null): ClassFacts => {
  if (prototype === null || Object.getPrototypeOf(prototype) === null) return none
  let facts = known.get(prototype)
  if (facts === undefined) {
    const inherited = factsOf(Object.getPrototypeOf(prototype))
    const members = Object.entries(Object.getOwnPropertyDescriptors(prototype))
    const type: unknown = members.find(([name]) => name === "constructor")?.[1].value
    const source = typeof type === "function" ? Function.prototype.toString.call(type) : ""
    facts = {
      privateField: privateFieldIn(source) ?? inherited.privateField,
      getters: [...inherited.getters, ...members.flatMap(([name, { get }]) => (get && looksUp(get) ? name : []))]
    }
    known.set(prototype, facts)
  }
  return facts
}

const gives = (value: object, getter: string): boolean => {
  try {
    return Reflect.get(value, getter) !== undefined
  } catch {
    return false
  }
}

/** Names something that an instance holds outside its properties: a private field, or a getter that a copy of them lacks. */
export const hiddenStateOf = (value: object): string | undefined => {
  const prototype: object = Object.getPrototypeOf(value)
  const { getters, privateField } = factsOf(prototype)
  if (privateField !== undefined || getters.length === 0) return privateField
  const copy: object = Object.create(prototype, Object.getOwnPropertyDescriptors(value))
  return getters.find((getter) => !gives(copy, getter) && gives(value, getter))
}
