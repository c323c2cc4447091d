import { randomBytes, randomUUID } from "node:crypto"
import { setTimeout as sleep } from "node:timers/promises"
import type { Budget, Phase, Sample, Work } from "./contestant.js"
import { expectCount } from "./contestant.js"

/** Bounds a round's memory. Only the in-memory stores get this far. */
const maxKeys = 250_000
/** Duplicates cycle over the newest keys, so that a faster contestant does not face a larger working set. */
export const replayedKeys = 10_000
/** Reading the clock costs about 0.05 µs, so fast contestants have only some of their calls timed. */
const timedCallsPerSecond = 20_000

export interface Line {
  readonly sku: string
  readonly quantity: number
}

export interface Receipt {
  readonly order: number
  readonly status: string
  readonly lines?: ReadonlyArray<Line>
}

const linesOf = (bytes: number): ReadonlyArray<Line> => {
  const line = (): Line => ({ sku: randomBytes(11).toString("hex"), quantity: 3 })
  return Array.from({ length: Math.round(bytes / (JSON.stringify(line()).length + 1)) }, line)
}

// Flat, like a key parsed from a message: randomUUID returns a rope, which its first reader would pay to flatten.
const freshKey = (): string => Buffer.from(randomUUID(), "latin1").toString("latin1")

/** Hands out the orders of one phase, and times them. */
export class Meter {
  calls = 0
  #began = 0
  #limit: number
  readonly #latencies: Array<number> = []

  constructor(
    private readonly orderOf: (call: number) => number,
    private readonly seconds: number,
    limit: number,
    private readonly stride: number
  ) {
    this.#limit = limit
  }

  /** The next order to process, or -1 when the phase is over. */
  next(): number {
    if (this.calls === 0) this.#began = performance.now()
    return this.calls < this.#limit ? this.orderOf(this.calls++) : -1
  }

  /** Call right after `next`, and give the result to `stop`. */
  start(): number {
    return this.calls % this.stride === 0 ? performance.now() : 0
  }

  stop(started: number): void {
    if (started === 0) return
    const now = performance.now()
    this.#latencies.push(now - started)
    if (now - this.#began > this.seconds * 1000) this.#limit = 0
  }

  sample(): Sample {
    const seconds = (performance.now() - this.#began) / 1000
    const sorted = Float64Array.from(this.#latencies).sort()
    const micros = (quantile: number): number => (sorted[Math.floor(sorted.length * quantile)] ?? NaN) * 1000
    return { calls: this.calls, seconds, p50: micros(0.5), p99: micros(0.99) }
  }
}

/** The keys, the handler and the checks: the same for every contestant. An order is an index into the keys. */
export class Workload {
  /** Handler runs in this phase. */
  runs = 0
  readonly #keys: Array<string> = []
  readonly #lines: ReadonlyArray<Line> | undefined
  readonly #input: ReadonlyArray<Line> | undefined
  readonly #strides: Record<Phase, number> = { first: 1, duplicate: 1 }
  #processed = 0

  constructor(readonly work: Work) {
    this.#lines = work.resultBytes === undefined ? undefined : linesOf(work.resultBytes - 40)
    this.#input = work.fingerprintBytes === undefined ? undefined : linesOf(work.fingerprintBytes - 20)
  }

  key(order: number): string {
    return this.#keys[order] as string
  }

  /** What to fingerprint, if the scenario has anything. */
  input(order: number): Record<string, unknown> | undefined {
    return this.#input && { order, lines: this.#input }
  }

  /** The handler's body. */
  charge(order: number): Receipt {
    this.runs++
    return this.#lines ? { order, status: "paid", lines: this.#lines } : { order, status: "paid" }
  }

  /** The handler, for promise-based contestants. */
  async handle(order: number): Promise<Receipt> {
    if (this.work.handlerMillis !== undefined) await sleep(this.work.handlerMillis)
    return this.charge(order)
  }

  check(order: number, value: unknown): void {
    const receipt = value as Receipt | undefined
    if (
      receipt?.order !== order ||
      receipt.status !== "paid" ||
      receipt.lines?.length !== this.#lines?.length ||
      receipt.lines?.at(-1)?.sku !== this.#lines?.at(-1)?.sku
    ) {
      throw new Error(`order ${order} was answered with ${JSON.stringify(value)?.slice(0, 200)}`)
    }
  }

  /** Times one phase, which `drive` runs by emptying the meter. */
  async time(phase: Phase, budget: Budget, drive: (meter: Meter) => Promise<unknown>): Promise<Sample> {
    const meter = phase === "first" ? this.#firstRuns(budget) : this.#duplicates(budget)
    this.runs = 0
    await drive(meter)
    const sample = meter.sample()
    if (phase === "first") this.#processed = Math.ceil(sample.calls / (this.work.copies ?? 1))
    // Odd, so that it does not fall in step with anyone's batch size.
    this.#strides[phase] = Math.floor(sample.calls / sample.seconds / timedCallsPerSecond) | 1
    return sample
  }

  /** `time`, and then checks that the handler ran once for each new key and never for a duplicate. */
  async measure(phase: Phase, budget: Budget, drive: (meter: Meter) => Promise<unknown>): Promise<Sample> {
    const sample = await this.time(phase, budget, drive)
    expectCount("handler runs", this.runs, phase === "first" ? this.#processed : 0)
    return sample
  }

  #firstRuns({ seconds, calls }: Budget): Meter {
    const copies = this.work.copies ?? 1
    const keys = calls ?? maxKeys
    for (let order = 0; order < this.#processed; order++) this.#keys[order] = freshKey()
    while (this.#keys.length < keys) this.#keys.push(freshKey())
    return new Meter((call) => Math.floor(call / copies), seconds, keys * copies, this.#strides.first)
  }

  #duplicates({ seconds, calls }: Budget): Meter {
    const count = Math.min(this.#processed, replayedKeys)
    const oldest = this.#processed - count
    return new Meter((call) => oldest + (call % count), seconds, calls ?? 2 ** 30, this.#strides.duplicate)
  }
}
