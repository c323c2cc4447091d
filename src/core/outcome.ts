import { copyJson } from "./json.js"
import { rememberLast } from "./rememberLast.js"

/**
 * The stored outcome of a run: empty for void, a result's JSON, `!` and a final error's JSON, or `?` where the result
 * could not be stored (`!?` for such a final error).
 */
export const finalErrorMark = "!"
export const notStored = "?"
export const noOutcome = (): string => ""

/** A stored outcome, with its value as JSON: no Schema is at hand here. */
export type Outcome =
  | { readonly _tag: "Success"; readonly value: unknown }
  | { readonly _tag: "Failure"; readonly value: unknown }
  | { readonly _tag: "Unavailable"; readonly reason: "notStored" | "undecodable" }

// Duplicates get objects of their own, but the long strings in them exist once.
const parseJson = rememberLast((json): unknown => JSON.parse(json), copyJson)

export const parseOutcome = (text: string): Outcome => {
  const isFinalError = text.startsWith(finalErrorMark)
  const json = isFinalError ? text.slice(1) : text
  if (json === notStored) return { _tag: "Unavailable", reason: "notStored" }
  try {
    return { _tag: isFinalError ? "Failure" : "Success", value: json === "" ? undefined : parseJson(json) }
  } catch {
    return { _tag: "Unavailable", reason: "undecodable" }
  }
}
