/** A message that carries its own identity. */
export * as Envelope from "./Envelope.js"
export * from "./core/Errors.js"
/** The guard: `withIdempotency`, `withOutcome`, `claim` and `downstreamKey`. */
export * as Idempotency from "./Idempotency.js"
export { claim, downstreamKey, withIdempotency, withOutcome } from "./Idempotency.js"
export type { DurationInput } from "./core/options.js"
/** The service that keeps records: `inspect`, `list` and `forget` them, or back it with a store of your own. */
export * as Storage from "./Storage.js"
export type { PostgresStorage } from "./sql/Transactions.js"
