import * as Effect from "effect/Effect"
import { type DurationInput, toCount } from "../core/options.js"
import { type Namespace, namespaceOf } from "../guard/Namespace.js"
import type { TransactionChoice } from "../guard/Options.js"
import { type AnyPolicy, checkPolicy } from "../guard/policy.js"
import { extraRecords } from "./extraRecords.js"
import { isMoved, isTransient, type Method, toMethods } from "./rules.js"
import { StoredResponse } from "./storedResponse.js"

/** The options of every kind of server. Each has its own way to name a `Principal`. */
export interface ServerOptions<Principal, T extends TransactionChoice> {
  /** Which application this is, so that two on one store never get each other's responses. `null` opts out. */
  readonly name: string | null
  /**
   * The authenticated caller, so that one caller never gets another's response. `null` if there is only one. Unless it
   * comes from a service that authentication provided, a replay also needs the first request's cookies, tokens and keys.
   */
  readonly principal: Principal | null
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

/** Which requests are guarded, where no endpoint declares it. */
export interface RequestOptions {
  /** Whether a guarded method without a key gets 400. Default false: it runs unguarded. */
  readonly required?: boolean | undefined
  /** The methods to guard. On any other the header is ignored. Default POST and PATCH. */
  readonly methods?: ReadonlyArray<Method> | undefined
}

/** The options, checked and with their defaults. */
export interface Settings {
  readonly namespace: Namespace
  readonly policy: AnyPolicy
  readonly required: boolean
  /** Without a list, every method is guarded. */
  readonly methods: ReadonlySet<string> | undefined
  readonly hasPrincipal: boolean
  readonly authenticatedOutside: boolean
  readonly releaseOn: (status: number) => boolean
  readonly maxBodyBytes: number
}

/** Throws an error that names a bad option. */
export const toSettings = (options: ServerOptions<unknown, TransactionChoice> & RequestOptions): Settings => {
  const { authenticatedOutside = false, maxBodyBytes = 10 << 20, name, principal, releaseOn = isTransient } = options
  if (principal !== null && typeof principal !== "function" && !Effect.isEffect(principal)) {
    throw new TypeError(
      "principal must name the authenticated caller, as a function of the request or an Effect, or be null if there is only one"
    )
  }
  if (name === extraRecords.name)
    throw new TypeError(`name cannot be "${name}", under which streamed bodies are stored`)
  if (typeof authenticatedOutside !== "boolean") throw new TypeError("authenticatedOutside must be true or false")
  if (typeof releaseOn !== "function") throw new TypeError("releaseOn must be a function of the status")
  const { claimTtl, grace, maxResultBytes, maxRun, retention = "24 hours", transaction, wait = "0 millis" } = options
  const limits = { claimTtl, retention, wait, grace, maxRun, maxResultBytes }
  const policy = { ...limits, transaction, success: StoredResponse, failure: StoredResponse }
  checkPolicy(policy)
  return {
    namespace: namespaceOf("http", name),
    policy,
    required: options.required === true,
    methods: toMethods(options.methods),
    hasPrincipal: principal !== null,
    authenticatedOutside,
    releaseOn: (status) => isMoved(status) || releaseOn(status),
    maxBodyBytes: toCount("maxBodyBytes", maxBodyBytes)
  }
}
