import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Effect from "effect/Effect"
import { type AnyPolicy, checkPolicy } from "../guard/policy.js"
import { type Namespace, namespaceOf } from "../guard/Namespace.js"
import { type DurationInput, toCount } from "../core/options.js"
import type { TransactionChoice } from "../guard/Options.js"
import { isMoved, isTransient } from "./protocol.js"
import { bodies } from "./Recording.js"
import { StoredResponse } from "./storedResponse.js"

/** Names the authenticated caller, from the request or from a service that authentication provides. */
export type Principal<E, R> =
  | ((request: HttpServerRequest) => string | Effect.Effect<string, E, R>)
  | Effect.Effect<string, E, R>

/** The options that both server forms take. */
export interface GuardOptions<E = never, R = never, T extends TransactionChoice = never> {
  /** Which application this is, so that two on one store never get each other's responses. `null` opts out. */
  readonly name: string | null
  /**
   * The authenticated caller, so that one caller never gets another's response. `null` if there is only one. Unless it
   * comes from a service that authentication provided, a replay also needs the first request's cookies, tokens and keys.
   */
  readonly principal: Principal<E, R> | null
  /** Says that a gateway has authenticated every request, so a retry may come with other credentials. Default false. */
  readonly authenticatedOutside?: boolean | undefined
  /**
   * Which statuses free the key for a retry. Default `isTransient`. One that asks for the request to be sent again in
   * another way, such as 308 or 428, always does. All others are stored and replayed.
   */
  readonly releaseOn?: ((status: number) => boolean) | undefined
  /** A keyed body is held in memory. One past this, or past a smaller `MaxBodySize`, gets 413. Default 10 MiB. */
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
  readonly namespace: Namespace
  readonly policy: AnyPolicy
  readonly principal: Principal<unknown, unknown> | null
  readonly authenticatedOutside: boolean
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
  const { authenticatedOutside = false, name } = options
  if (name === bodies.name) throw new TypeError(`name cannot be "${name}", under which streamed bodies are stored`)
  if (typeof authenticatedOutside !== "boolean") throw new TypeError("authenticatedOutside must be true or false")
  if (typeof releaseOn !== "function") throw new TypeError("releaseOn must be a function of the status")
  const { maxBodyBytes = 10 << 20, retention = "24 hours", wait = "0 millis" } = options
  const limits = { claimTtl, retention, wait, grace, maxRun, maxResultBytes }
  const policy = { ...limits, transaction, success: StoredResponse, failure: StoredResponse }
  checkPolicy(policy)
  return {
    namespace: namespaceOf("http", name),
    policy,
    principal,
    authenticatedOutside,
    releaseOn: (status) => isMoved(status) || releaseOn(status),
    maxBodyBytes: toCount("maxBodyBytes", maxBodyBytes)
  }
}
