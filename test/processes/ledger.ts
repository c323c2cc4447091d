import { closeSync, openSync, readSync, writeSync } from "node:fs"

/** Milliseconds on the machine's monotonic clock, which every process shares and no wall clock moves. */
export const now = () => Number(process.hrtime.bigint() / 1000n) / 1000

/** `dataLoss` is an outage after which the store may lack writes that it acknowledged. */
export type FaultKind = "kill" | "freeze" | "outage" | "dataLoss" | "harmless"

/** A run is named by its claim's owner token, and that name is the handler's result. */
export type Fact =
  // What the handler and its caller saw. "effect" is the outside call that should happen once.
  | { type: "effect" | "parked" | "finished"; id: string; run: string }
  | { type: "ack"; id: string; run: string; replayed: boolean }
  | { type: "nack"; id: string; error: string }
  // What the store answered.
  | { type: "claimed"; run: string; sent: number; ttl: number }
  | { type: "confirmed" | "refused"; run: string }
  | { type: "storageFailed" }
  // The worker's event loop, or one of its round trips, stood still since `from`.
  | { type: "stall"; from: number }
  | { type: "log"; text: string }
  // What the test did. A fault without a victim strikes every worker.
  | { type: "fault"; kind: FaultKind; victim?: string | undefined }
  | { type: "healed" }

export type Line = Fact & { by: string; at: number }
export type LineOf<Type extends Line["type"]> = Line & { type: Type }

export const only = <Type extends Line["type"]>(lines: ReadonlyArray<Line>, type: Type) =>
  lines.filter((line): line is LineOf<Type> => line.type === type)

/** One file that all processes append to. Each append is one synchronous write, so SIGKILL loses none. */
export class Ledger {
  readonly #file: number
  readonly #author: string
  readonly #lines: Array<Line> = []
  readonly #buffer = Buffer.alloc(1 << 20)
  #position = 0

  constructor(path: string, author: string) {
    this.#file = openSync(path, "a+")
    this.#author = author
  }

  append(...facts: Array<Fact>) {
    const stamp = { by: this.#author, at: now() }
    // The leading newline keeps a write that SIGKILL cut short from spoiling the next one.
    if (facts.length > 0)
      writeSync(this.#file, facts.map((fact) => `\n${JSON.stringify({ ...fact, ...stamp })}\n`).join(""))
  }

  /** Every line so far, in the order of writing. */
  read(): ReadonlyArray<Line> {
    for (;;) {
      const size = readSync(this.#file, this.#buffer, 0, this.#buffer.length, this.#position)
      const whole = this.#buffer.subarray(0, size).lastIndexOf("\n") + 1
      if (whole === 0) return this.#lines
      this.#position += whole
      for (const text of this.#buffer.toString("utf8", 0, whole).split("\n")) {
        if (text.endsWith("}")) this.#lines.push(JSON.parse(text))
      }
    }
  }

  close() {
    closeSync(this.#file)
  }
}
