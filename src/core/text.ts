export const maxTextBytes = 1024

/** Why a value cannot be an id, a name or a part of a key, if it cannot. Postgres stores what passes unchanged. */
export const problemWith = (text: unknown): string | undefined => {
  if (text === undefined || text === null) return "is missing"
  if (typeof text !== "string") return `is not a string but of type ${typeof text}`
  if (text === "") return "is empty"
  if (text.length > maxTextBytes || Buffer.byteLength(text) > maxTextBytes) return "is longer than 1,024 bytes"
  if (text.includes("\0")) return "holds a NUL"
  return text.isWellFormed() ? undefined : "holds a lone surrogate"
}

/** Returns text that passes `problemWith`, or throws an error that names the field or option. */
export const checkText = (field: string, value: unknown): string => {
  const problem = problemWith(value)
  if (problem !== undefined) throw new TypeError(`${field} ${problem}`)
  return value as string
}
