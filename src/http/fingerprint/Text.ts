import { createHash, hash } from "node:crypto"
import { StringDecoder } from "node:string_decoder"
import type { Sliced } from "./slices.js"

/** Text in pieces. One long string, built from a million short ones, would have to be joined without a pause. */
export type Text = string | ReadonlyArray<Text>

/** How many characters, or bytes, are worked on between two chances to pause. */
export const pieceLength = 16_384
export const pieceBytes = 1 << 18

/** Builds a `Text`, and never copies the long pieces in it. */
export class TextWriter {
  #pieces: Array<Text> | undefined
  #last = ""

  add(text: Text): this {
    if (typeof text === "string" && this.#last.length + text.length <= pieceLength) {
      this.#last += text
    } else {
      // Reading a character makes V8 join the string's parts, which take far more memory than their characters.
      this.#last.charCodeAt(0)
      ;(this.#pieces ??= []).push(this.#last, text)
      this.#last = ""
    }
    return this
  }

  get text(): Text {
    return this.#pieces === undefined ? this.#last : [this.#pieces, this.#last]
  }
}

export const endsInHighSurrogate = (text: string, end: number): boolean =>
  (text.charCodeAt(end - 1) & 0xfc00) === 0xd800

/** Calls `visit` with each short piece of a text, in order. No piece ends within a character. */
export function* eachPiece(whole: Text, visit: (piece: string) => unknown): Sliced<void> {
  const pending = [whole]
  for (let text = pending.pop(); text !== undefined; text = pending.pop()) {
    if (typeof text !== "string") {
      for (let index = text.length - 1; index >= 0; index--) pending.push(text[index]!)
      continue
    }
    for (let start = 0; start < text.length;) {
      const end = start + pieceLength + Number(endsInHighSurrogate(text, start + pieceLength))
      visit(text.slice(start, (start = end)))
      yield
    }
  }
}

/** The SHA-256 of text as UTF-8, or of bytes. */
export function* digest(content: Text | Uint8Array): Sliced<string> {
  const isFlat = typeof content === "string" || content instanceof Uint8Array
  if (isFlat && content.length <= pieceLength) return hash("sha256", content, "base64url")
  const sum = createHash("sha256")
  if (content instanceof Uint8Array) {
    for (let at = 0; at < content.length; at += pieceBytes) yield void sum.update(content.subarray(at, at + pieceBytes))
  } else {
    yield* eachPiece(content, (piece) => sum.update(piece))
  }
  return sum.digest("base64url")
}

export function* decodeUtf8(bytes: Buffer): Sliced<string> {
  if (bytes.length <= pieceBytes) return bytes.toString()
  const decoder = new StringDecoder()
  let text = ""
  for (let at = 0; at < bytes.length; at += pieceBytes) {
    text += decoder.write(bytes.subarray(at, at + pieceBytes))
    yield
  }
  return text + decoder.end()
}
