import { type Allowed, type DurationInput, toCount, toMillis } from "./options.js"

/** The guard's limits. Set them on a call, or on the Layer for the whole application. */
export interface LimitOptions {
  /** How long a dead worker's claim blocks the key. A live worker's claim is renewed. Default 5 minutes. */
  readonly claimTtl?: DurationInput | undefined
  /** How long a processed key keeps deduplicating. Default `Duration.infinity`. */
  readonly retention?: DurationInput | undefined
  /** How long a duplicate waits for a run in flight before it fails with `InFlight`. Default 10 seconds. */
  readonly wait?: DurationInput | undefined
  /** How long an interrupted caller lets its handler finish. Zero is plain interruption. Default 10 seconds. */
  readonly grace?: DurationInput | undefined
  /** A handler still running after this is interrupted, and the call fails with `ClaimLost`. Default 1 hour. */
  readonly maxRun?: DurationInput | undefined
  /** A result whose JSON is larger is not stored, and duplicates get `ResultUnavailable`. Default 1 MiB. */
  readonly maxResultBytes?: number | undefined
}

/** Limits as numbers; durations in milliseconds. */
export type Limits = { readonly [Name in keyof LimitOptions]-?: number }

export const defaultLimits: Limits = {
  claimTtl: 300_000,
  retention: Infinity,
  wait: 10_000,
  grace: 10_000,
  maxRun: 3_600_000,
  maxResultBytes: 1 << 20
}

// The guard reads its options on every call, and a call site repeats its text.
const reader = (option: string, allowed: Allowed): ((input: DurationInput) => number) => {
  const known = new Map<DurationInput, number>()
  return (input) => {
    let millis = known.get(input)
    if (millis === undefined) {
      if (known.size >= 64) known.clear()
      known.set(input, (millis = toMillis(option, input, allowed)))
    }
    return millis
  }
}

const claimTtl = reader("claimTtl", {})
const retention = reader("retention", { infinite: true })
const wait = reader("wait", { zero: true, infinite: true })
const grace = reader("grace", { zero: true, infinite: true })
const maxRun = reader("maxRun", { infinite: true })

/** Lays options over `base`, or throws an error that names the bad one. */
export const readLimits = (options: LimitOptions, base: Limits): Limits => ({
  claimTtl: options.claimTtl === undefined ? base.claimTtl : claimTtl(options.claimTtl),
  retention: options.retention === undefined ? base.retention : retention(options.retention),
  wait: options.wait === undefined ? base.wait : wait(options.wait),
  grace: options.grace === undefined ? base.grace : grace(options.grace),
  maxRun: options.maxRun === undefined ? base.maxRun : maxRun(options.maxRun),
  maxResultBytes:
    options.maxResultBytes === undefined ? base.maxResultBytes : toCount("maxResultBytes", options.maxResultBytes)
})

/** A Layer's `timeout`, in milliseconds. */
export const timeoutOf = (options: { readonly timeout?: DurationInput | undefined }): number =>
  toMillis("timeout", options.timeout ?? "5 seconds")
