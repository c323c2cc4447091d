import { type DurationInput, toCount, toMillis } from "../../core/options.js"

/** The options of `Outbox.layerRelay`. */
export interface RelayOptions {
  /** The most messages in one call to the Publisher. Four full batches can be in flight. Default: 2,500. */
  readonly batchSize?: number | undefined
  /** How often a message may be `Unsendable` before it is parked. An outage does not count. Default: 10. */
  readonly maxAttempts?: number | undefined
  /** The wait after a message's first failure. It doubles with each one. Default: 500 ms. */
  readonly minBackoff?: DurationInput | undefined
  /** The longest wait between attempts. After an outage it is 5 seconds at most. Default: 1 minute. */
  readonly maxBackoff?: DurationInput | undefined
  /** A publish that takes longer is interrupted and counts as `Unavailable`. Default: 30 seconds. */
  readonly publishTimeout?: DurationInput | undefined
  /** How long a dead or frozen relay's batches stay blocked. A live relay's claims are renewed. Default: 10 seconds. */
  readonly claimTtl?: DurationInput | undefined
  /** The longest sleep of an idle relay, and so the delay when a wake-up is lost. Default: 500 ms. */
  readonly pollInterval?: DurationInput | undefined
  /** Wake on LISTEN, over one connection outside the pool. It has no use behind PgBouncer. Default: `true`. */
  readonly listen?: boolean | undefined
  /** How long closing the Layer waits for publishes in flight. Those cut off are sent again. Default: 10 seconds. */
  readonly grace?: DurationInput | undefined
}

/** `RelayOptions`, checked, with durations in milliseconds. */
export type RelaySettings = Readonly<Record<Exclude<keyof RelayOptions, "listen">, number>> & {
  readonly listen: boolean
}

/** Checks the options, or throws an error that names the bad one. */
export const relaySettingsOf = (options: RelayOptions): RelaySettings => {
  const minBackoff = toMillis("minBackoff", options.minBackoff ?? "500 millis")
  return {
    batchSize: toCount("batchSize", options.batchSize ?? 2500),
    maxAttempts: toCount("maxAttempts", options.maxAttempts ?? 10),
    minBackoff,
    maxBackoff: toMillis("maxBackoff", options.maxBackoff ?? `${Math.max(minBackoff, 60_000)} millis`),
    publishTimeout: toMillis("publishTimeout", options.publishTimeout ?? "30 seconds"),
    claimTtl: toMillis("claimTtl", options.claimTtl ?? "10 seconds"),
    pollInterval: toMillis("pollInterval", options.pollInterval ?? "500 millis"),
    listen: options.listen ?? true,
    grace: toMillis("grace", options.grace ?? "10 seconds", { zero: true })
  }
}
