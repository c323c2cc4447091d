/** A key's record. It is in flight until it has an outcome. */
export interface MemoryRecord {
  readonly key: string
  readonly owner: string
  since: number
  expiresAt: number
  holder: string | undefined
  fingerprint: string | undefined
  outcome: string | undefined
}

// The record, its strings' headers and its Map entry; characters count as two bytes.
const overheadBytes = 240
const bucketMillis = 1000

const sizeOf = (record: MemoryRecord): number => overheadBytes + 2 * (record.key.length + (record.outcome?.length ?? 0))

/** The records of the memory Layer, which free themselves once expired and know their size. */
export class Records {
  /** Read it freely, but change it only through the methods, which keep `bytes`. */
  readonly byKey = new Map<string, MemoryRecord>()
  /** Processed records by the second in which they expire, so that freeing them never scans the rest. */
  readonly #expiring = new Map<number, Array<MemoryRecord>>()
  #sweptBucket = 0
  #scannedAt = -Infinity
  bytes = 0

  live(key: string, now: number): MemoryRecord | undefined {
    const record = this.byKey.get(key)
    if (record === undefined || record.expiresAt > now) return record
    this.delete(record)
    return undefined
  }

  add(record: MemoryRecord): void {
    this.byKey.set(record.key, record)
    this.bytes += sizeOf(record)
  }

  delete(record: MemoryRecord): void {
    this.byKey.delete(record.key)
    this.bytes -= sizeOf(record)
    // Its expiry bucket may hold on to it for a long time yet.
    record.outcome = undefined
  }

  setOutcome(record: MemoryRecord, outcome: string, expiresAt: number): void {
    record.outcome = outcome
    record.expiresAt = expiresAt
    this.bytes += 2 * outcome.length
    if (expiresAt === Infinity) return
    const second = Math.max(Math.ceil(expiresAt / bucketMillis), this.#sweptBucket + 1)
    const bucket = this.#expiring.get(second)
    if (bucket === undefined) this.#expiring.set(second, [record])
    else bucket.push(record)
  }

  sweep(now: number): void {
    const from = this.#sweptBucket
    const to = (this.#sweptBucket = Math.floor(now / bucketMillis))
    if (to - from > this.#expiring.size) {
      for (const second of this.#expiring.keys()) if (second <= to) this.#free(second, now)
    } else for (let second = from + 1; second <= to; second++) this.#free(second, now)
  }

  /** Also finds lapsed claims, and what expired within this second. It reads every record, so a large store waits between scans. */
  scan(now: number): void {
    if (Math.abs(now - this.#scannedAt) < this.byKey.size / 1000) return
    this.#scannedAt = now
    for (const record of this.byKey.values()) if (record.expiresAt <= now) this.delete(record)
  }

  #free(second: number, now: number): void {
    for (const record of this.#expiring.get(second) ?? []) this.live(record.key, now)
    this.#expiring.delete(second)
  }
}
