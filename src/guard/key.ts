import { hash } from "node:crypto"
import { InvalidKey } from "../Errors.js"

const maxPartBytes = 1024
// A Postgres index entry holds 2,704 bytes, and escaping can triple a part.
const maxStoredBytes = 2048
// UTF-8 takes at most three bytes for one UTF-16 unit.
const bytesPerUnit = 3

const needsCare = /[^\x20-\x24\x26-\x39\x3b-\x7a\x7c-\ud7ff]/
// ":" divides parts, "%" escapes, and "{" would choose the Redis Cluster slot.
const escapes: Record<string, string> = { "%": "%25", ":": "%3A", "{": "%7B" }

/** Why a value cannot be part of a key, if it cannot. */
export const problemWith = (part: unknown): string | undefined => {
  if (part === undefined || part === null) return "is missing"
  if (typeof part !== "string") return `is not a string but of type ${typeof part}`
  if (part === "") return "is empty"
  if (part.length > maxPartBytes || Buffer.byteLength(part) > maxPartBytes) return "is longer than 1,024 bytes"
  if (part.includes("\0")) return "holds a NUL"
  return part.isWellFormed() ? undefined : "holds a lone surrogate"
}

export const escapePart = (part: string): string => part.replace(/[%:{]/g, (character) => escapes[character]!)

/** One part of a stored key. Escaping keeps different identities from ever giving one key. */
export const encodePart = (value: unknown, part: InvalidKey["part"]): string | InvalidKey => {
  const isText = typeof value === "string"
  if (isText && value !== "" && value.length * bytesPerUnit <= maxPartBytes && !needsCare.test(value)) return value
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
