/** Gathers chunks in one growing buffer, so that a million tiny chunks cost no more than their bytes. */
export class Bytes {
  length = 0
  #buffer: Buffer = nothing

  add(chunk: Uint8Array): void {
    const length = this.length + chunk.length
    if (length > this.#buffer.length) {
      const larger = Buffer.allocUnsafe(Math.max(length, this.length * 2))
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

const nothing = Buffer.alloc(0)
