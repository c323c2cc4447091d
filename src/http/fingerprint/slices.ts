import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { createHash, hash } from "node:crypto"
import { StringDecoder } from "node:string_decoder"
import { setImmediate } from "node:timers"

/** A long computation, which yields wherever it can be paused to let other requests be served. */
export type Sliced<A> = Generator<undefined, A, undefined>

const sliceMillis = 10
// Up to this size, the worst body takes about one slice.
const smallBytes = 64 << 10
const largeBytes = 1 << 20

/** Lets the event loop take a turn. `Effect.yieldNow` would only let other fibers run, and no I/O. */
const pause: Effect.Effect<void> = Effect.async((resume) => void setImmediate(resume, Exit.void))

/** Runs one slice now, and each further slice after a turn of the event loop. */
const runSlices = <A>(work: Sliced<A>): Effect.Effect<A> => {
  let next = work.next()
  const until = next.done ? 0 : performance.now() + sliceMillis
  while (!next.done && performance.now() < until) next = work.next()
  return next.done ? Exit.succeed(next.value) : Effect.flatMap(pause, () => runSlices(work))
}

const medium = Effect.unsafeMakeSemaphore(1)
const large = Effect.unsafeMakeSemaphore(1)

/**
 * Does the work on a body of `bytes`. Large bodies go one at a time: side by side, their slices would add up and their
 * parsed forms would fill the heap. There are two queues, so that 100 KB does not wait behind 10 MB.
 */
export const runInSlices = <A>(work: Sliced<A>, bytes: number): Effect.Effect<A> => {
  if (bytes <= smallBytes) return runSlices(work)
  return (bytes <= largeBytes ? medium : large).withPermits(1)(Effect.flatMap(pause, () => runSlices(work)))
}

type Named = readonly [name: string, ...rest: Array<unknown>]

// For a few items, Array.sort costs several times as much.
const insertionSort = <A extends Named>(items: Array<A>): Array<A> => {
  for (let index = 1; index < items.length; index++) {
    const item = items[index]!
    let place = index
    for (; place > 0 && item[0] < items[place - 1]![0]; place--) items[place] = items[place - 1]!
    items[place] = item
  }
  return items
}

/** A stable merge sort by UTF-16 code unit, which no locale changes. */
export function* sortByName<A extends Named>(items: Array<A>): Sliced<Array<A>> {
  if (items.length <= 8) return insertionSort(items)
  const left = yield* sortByName(items.slice(0, items.length >> 1))
  const right = yield* sortByName(items.slice(left.length))
  for (let at = 0, l = 0, r = 0; at < items.length; at++) {
    if (at % 1024 === 16) yield
    const takeRight = l === left.length || (r < right.length && right[r]![0] < left[l]![0])
    items[at] = takeRight ? right[r++]! : left[l++]!
  }
  return items
}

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
