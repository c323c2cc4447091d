import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Effect from "effect/Effect"
import { type AnyPolicy, checkPolicy } from "../../guard/Call.js"
import { type DurationInput, toCount } from "../../internal/options.js"
import type { TransactionChoice } from "../../Options.js"
import { isTransient } from "./protocol.js"
import { StoredResponse } from "./storedResponse.js"

/** Names the authenticated caller, from the request or from a service that authentication provides. */
export type Principal<E, R> =
  | ((request: HttpServerRequest) => string | Effect.Effect<string, E, R>)
  | Effect.Effect<string, E, R>

/** The options that both server forms take. */
export interface GuardOptions<E = never, R = never, T extends TransactionChoice = never> {
  /**
   * The authenticated caller, so that one caller never gets another's response. `null` if there is only one. A replay
   * skips everything inside the guard, so never take it from a header that nothing before the guard has checked.
   */
  readonly principal: Principal<E, R> | null
  /** Which statuses free the key for a retry. All others are stored and replayed. Default `isTransient`. */
  readonly releaseOn?: ((status: number) => boolean) | undefined
  /** A keyed request with a larger body gets 413. The body is held in memory. Default 10 MiB. */
  readonly maxBodyBytes?: number | undefined
  /** A larger response reaches its first caller but is not kept, and retries get 410. Default: the Layer's, 1 MiB. */
  readonly maxResultBytes?: number | undefined
  /** How long a response is replayed. Default 24 hours, whatever the Layer says. */
  readonly retention?: DurationInput | undefined
  /** How long a duplicate waits for a request in flight before it gets 409. Default zero, whatever the Layer says. */
  readonly wait?: DurationInput | undefined
  /** How long a dead server's claim blocks the key. Default: the Layer's, 5 minutes. */
  readonly claimTtl?: DurationInput | undefined
  /** How long a handler may go on once the Storage Layer closes. A hang-up never stops it. Default: the Layer's, 10 seconds. */
  readonly grace?: DurationInput | undefined
  /** A handler still running after this is interrupted, and the request gets 503. Default: the Layer's, 1 hour. */
  readonly maxRun?: DurationInput | undefined
  /** `PostgresStorage.transaction` commits the response with the handler's writes. A failure or a release undoes them. */
  readonly transaction?: T | undefined
}

/** `GuardOptions`, checked and with their defaults. */
export interface Settings {
  readonly policy: AnyPolicy
  readonly principal: ((request: HttpServerRequest) => unknown) | null
  readonly releaseOn: (status: number) => boolean
  readonly maxBodyBytes: number
}

/** Throws an error that names a bad option. */
export const toSettings = (options: GuardOptions<unknown, unknown, TransactionChoice>): Settings => {
  const { claimTtl, grace, maxResultBytes, maxRun, principal, releaseOn = isTransient, transaction } = options
  if (principal !== null && typeof principal !== "function" && !Effect.isEffect(principal)) {
    throw new TypeError(
      "principal must name the authenticated caller, as a function of the request or an Effect, or be null if there is only one"
    )
  }
  if (typeof releaseOn !== "function") throw new TypeError("releaseOn must be a function of the status")
  const { maxBodyBytes = 10 << 20, retention = "24 hours", wait = "0 millis" } = options
  const limits = { claimTtl, retention, wait, grace, maxRun, maxResultBytes }
  const policy = { ...limits, transaction, success: StoredResponse, failure: StoredResponse }
  checkPolicy(policy)
  return {
    policy,
    // A Context.Tag is both an Effect and a class.
    principal: Effect.isEffect(principal) ? () => principal : principal,
    releaseOn,
    maxBodyBytes: toCount("maxBodyBytes", maxBodyBytes)
  }
}
