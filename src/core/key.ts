import { hash } from "node:crypto"
import { InvalidKey } from "./Errors.js"
import { maxTextBytes, problemWith } from "./text.js"

// A Postgres index entry holds 2,704 bytes, and escaping can triple a part.
const maxStoredBytes = 2048
// UTF-8 takes at most three bytes for one UTF-16 unit.
const bytesPerUnit = 3

const needsCare = /[^\x20-\x24\x26-\x39\x3b-\x7a\x7c-\ud7ff]/
// ":" divides parts, "%" escapes, and "{" would choose the Redis Cluster slot.
const escapes: Record<string, string> = { "%": "%25", ":": "%3A", "{": "%7B" }

export const escapePart = (part: string): string => part.replace(/[%:{]/g, (character) => escapes[character]!)

/** One part of a stored key. Escaping keeps different identities from ever giving one key. */
export const encodePart = (value: unknown, part: InvalidKey["part"]): string | InvalidKey => {
  const isText = typeof value === "string"
  if (isText && value !== "" && value.length * bytesPerUnit <= maxTextBytes && !needsCare.test(value)) return value
  const problem = problemWith(value)
  if (problem === undefined) return escapePart(value as string)
  return new InvalidKey({ key: isText ? value.slice(0, 64).toWellFormed() : "", part, problem })
}

/** Shortens a key that some store could not index. Escaping never yields `%#`, so it meets no other key. */
export const fitKey = (key: string): string =>
  key.length * bytesPerUnit <= maxStoredBytes || Buffer.byteLength(key) <= maxStoredBytes
    ? key
    : `${key.slice(0, 512).toWellFormed()}%#${hash("sha256", key, "base64url")}`

/** 32 hex digits, which every provider takes as an idempotency key. */
export const digestKey = (key: string): string => hash("sha256", key, "hex").slice(0, 32)
