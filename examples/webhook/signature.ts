import { Redacted } from "effect"
import { createHmac, timingSafeEqual } from "node:crypto"

const toleranceSeconds = 300

/** The headers of one delivery. Each retry of an event is signed anew. */
export const sign = (secret: Redacted.Redacted, body: Uint8Array, seconds: number) => ({
  "signature-time": String(seconds),
  signature: createHmac("sha256", Redacted.value(secret)).update(`${seconds}.`).update(body).digest("hex")
})

/** Whether the holder of `secret` signed these very bytes, and did so lately. */
export const isSigned = (
  secret: Redacted.Redacted,
  body: Uint8Array,
  headers: Readonly<Record<string, string>>,
  nowSeconds: number
): boolean => {
  const seconds = Number(headers["signature-time"])
  const given = Buffer.from(headers["signature"] ?? "", "hex")
  const expected = Buffer.from(sign(secret, body, seconds).signature, "hex")
  const isRecent = Math.abs(nowSeconds - seconds) <= toleranceSeconds
  return isRecent && given.length === expected.length && timingSafeEqual(given, expected)
}
