// What a contestant's module sees. Its default export is an `Open`, run in a process of its own.

export type StoreKind = "memory" | "redis" | "cluster" | "postgres"

/** The work of one scenario. It is sent to the contestant's process, so it is plain data. */
export interface Work {
  /** Calls in flight at once. */
  readonly concurrency: number
  /** The handler waits on a timer for this long. Without it the handler returns at once. */
  readonly handlerMillis?: number
  /** Pads the result with order lines, to about this much JSON. */
  readonly resultBytes?: number
  /** Each call also has an input of about this much JSON to fingerprint. */
  readonly fingerprintBytes?: number
  /** How many calls in a row share a key. */
  readonly copies?: number
  /** Picks one of the set-ups that a contestant's module offers. */
  readonly variant?: string
}

export interface Setting extends Work {
  readonly store: StoreKind
  readonly url: string
  /** The URL of a message broker, if the scenario's store comes with one. */
  readonly brokerUrl?: string | undefined
}

/** A round is `first`, on an empty store, and then `duplicate`, on the keys that `first` processed. */
export type Phase = "first" | "duplicate"

/** A phase ends when either runs out. */
export interface Budget {
  readonly seconds: number
  readonly calls?: number
}

export interface Sample {
  readonly calls: number
  readonly seconds: number
  /** Latencies in microseconds. A drained backlog has none. */
  readonly p50?: number
  readonly p99?: number
}

export interface Contestant {
  /** Rejects on a wrong answer, which voids the figure. */
  readonly run: (phase: Phase, budget: Budget) => Promise<Sample>
  readonly close: () => Promise<unknown>
}

export type Open = (setting: Setting) => Promise<Contestant>

/** Throws unless a count is what the work demands. */
export const expectCount = (what: string, actual: number, expected: number): void => {
  if (actual !== expected) throw new Error(`${what}: expected ${expected}, counted ${actual}`)
}
