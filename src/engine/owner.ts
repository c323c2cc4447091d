import { randomBytes } from "node:crypto"

const endings = Array.from({ length: 36 * 36 }, (_, count) => count.toString(36).padStart(2, "0"))
let stem = ""
let used = endings.length

/** A token for one run: 60 random bits, shared by a thousand runs, and a count. Random bytes for each would be slow. */
export const newOwner = (): string => {
  if (used === endings.length) {
    stem = randomBytes(8).toString("base64url").slice(0, 10)
    used = 0
  }
  return stem + endings[used++]
}
