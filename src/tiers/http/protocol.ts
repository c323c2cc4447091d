import { all as allMethods, type HttpMethod, isHttpMethod } from "@effect/platform/HttpMethod"
import { parseItem } from "structured-headers"
import type { Refusal } from "./Problem.js"

export const keyHeader = "idempotency-key"
export const maxKeyLength = 255

/** Reads the `methods` option, or throws an error that names it. */
export const toMethods = (methods: ReadonlyArray<HttpMethod> = ["POST", "PATCH"]): ReadonlySet<string> => {
  const names = Array.isArray(methods) ? methods.map((method) => String(method).toUpperCase()) : []
  if (names.length > 0 && names.every(isHttpMethod)) return new Set(names)
  throw new TypeError(`methods must list one or more of ${[...allMethods].join(", ")}`)
}

/** The statuses that release a key by default, because a retry may fare better: 5xx, 401, 403, 408, 409, 425 and 429. */
export const isTransient = (status: number): boolean =>
  status >= 500 ||
  status === 401 ||
  status === 403 ||
  status === 408 ||
  status === 409 ||
  status === 425 ||
  status === 429

// Not 302 or 303, which after a POST say where its result is.
const resendStatuses = new Set([
  301, 307, 308, 401, 405, 407, 411, 412, 413, 414, 415, 417, 421, 425, 426, 428, 431, 505, 511
])

/** Whether a status says that the request was not processed, and is to be sent to another place or in another way. */
export const asksToResend = (status: number): boolean => resendStatuses.has(status)

const missing: Refusal = {
  reason: "missing-key",
  detail: "This operation needs an Idempotency-Key header. Send a new UUID, and the same one with each retry."
}

const invalid = (problem: string): Refusal => ({
  reason: "invalid-key",
  detail: `The Idempotency-Key header ${problem}. Send it once, with 1 to ${maxKeyLength} printable ASCII characters.`
})

const notPrintable = /[^\x20-\x7e]/

/** The key in a header's value, which is a Structured Field String or bare text. Servers join repeats with a comma. */
export const parseKey = (value: string | undefined, required: boolean): string | undefined | Refusal => {
  if (value === undefined) return required ? missing : undefined
  if (notPrintable.test(value)) return invalid("holds a character that is not printable ASCII")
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
