/** Gathers chunks in one growing buffer, so that a million tiny chunks cost no more than their bytes. */
export class Bytes {
  length = 0
  #buffer: Buffer = nothing
  readonly #expected: number

  /** `expected` is how many bytes are said to come, if that is known. */
  constructor(expected: number = 0) {
    this.#expected = expected
  }

  add(chunk: Uint8Array): void {
    const length = this.length + chunk.length
    if (length > this.#buffer.length) {
      const larger = Buffer.allocUnsafe(Math.max(length, this.length * 2, length > largeBody ? this.#expected : 0))
      if (this.length > 0) this.#buffer.copy(larger, 0, 0, this.length)
      this.#buffer = larger
    }
    this.#buffer.set(chunk, this.length)
    this.length = length
  }

  get all(): Buffer {
    return this.length === this.#buffer.length ? this.#buffer : this.#buffer.subarray(0, this.length)
  }
}

// Past this, room is made for the whole at once: many large uploads that double together hold the event loop. Pages that
// are not written to take no memory.
const largeBody = 1 << 18
const nothing = Buffer.alloc(0)
