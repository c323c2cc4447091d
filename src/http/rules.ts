// What the server and the client agree on: the header, the methods that carry it, and the statuses that free its key.
import { parseItem } from "structured-headers"
import { type Refusal, refusal } from "./problems.js"

export const keyHeader = "idempotency-key"
export const maxKeyLength = 255

const allMethods = ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS"] as const

/** An HTTP method. */
export type Method = (typeof allMethods)[number]

/** Reads the `methods` option, or throws an error that names it. */
export const toMethods = (methods: ReadonlyArray<Method> = ["POST", "PATCH"]): ReadonlySet<string> => {
  const names = Array.isArray(methods) ? methods.map((method) => String(method).toUpperCase() as Method) : []
  if (names.length > 0 && names.every((name) => allMethods.includes(name))) return new Set(names)
  throw new TypeError(`methods must list one or more of ${allMethods.join(", ")}`)
}

/** Whether a status sends the client elsewhere with its key. A 302 or 303 does not: after a POST it says where the result is. */
export const isMoved = (status: number): boolean => status === 301 || status === 307 || status === 308

const notProcessed = new Set([401, 403, 405, 407, 408, 409, 411, 412, 413, 414, 415, 417, 421, 425, 426, 428, 429, 431])

/**
 * The statuses that release a key by default, because the request may fare better later, elsewhere or sent another way:
 * 5xx, 301, 307, 308, 401, 403, 405, 407 to 409, 411 to 415, 417, 421, 425, 426, 428, 429 and 431.
 */
export const isTransient = (status: number): boolean => status >= 500 || isMoved(status) || notProcessed.has(status)

const missing = "This operation needs an Idempotency-Key header. Send a new UUID, and the same one with each retry."
const advice = `Send it once, with 1 to ${maxKeyLength} printable ASCII characters.`
const invalid = (fault: string): Refusal => refusal("invalid-key", `The Idempotency-Key header ${fault}. ${advice}`)

/** The key in a header's value, which is a Structured Field String or bare text. Servers join repeats with a comma. */
export const parseKey = (value: string | undefined, required: boolean): string | undefined | Refusal => {
  if (value === undefined) return required ? refusal("missing-key", missing) : undefined
  if (/[^\x20-\x7e]/.test(value)) return invalid("holds a character that is not printable ASCII")
  let key = value.trim()
  if (key.startsWith('"')) {
    try {
      key = parseItem(key)[0] as string
    } catch {
      return invalid(/"\s*,/.test(key) ? "is repeated" : "opens with a quote, but is not a Structured Field String")
    }
  } else if (key.includes(",")) {
    return invalid("is repeated, or holds a comma outside quotes")
  }
  if (key === "") return invalid("is empty")
  return key.length > maxKeyLength ? invalid(`is longer than ${maxKeyLength} characters`) : key
}
