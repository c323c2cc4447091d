import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { hostname } from "node:os"
import type { Backend } from "./core/Backend.js"
import type { Entry, Filter, ForgetOptions, Records } from "./core/Entry.js"
import type { InFlight, StorageError } from "./core/Errors.js"
import type { ClaimFunction } from "./core/Lease.js"
import { defaultLimits, type LimitOptions, readLimits, timeoutOf } from "./core/limits.js"
import type { DurationInput } from "./core/options.js"
import { makeClaim } from "./engine/claim.js"
import { makeEngine } from "./engine/Engine.js"
import { makeRecords } from "./engine/records.js"

export * from "./core/Backend.js"
export type { Entry, Filter, ForgetOptions }
export type { Caller, ClaimRequest, Found, Lease, OpenTransaction } from "./core/Lease.js"
export type { Outcome } from "./core/outcome.js"

/** What every Storage Layer takes. The limits become the guard's defaults for the whole application. */
export interface Options extends LimitOptions {
  /** How long storage may be silent before a call gets `StorageError`. Waiting in line does not count. Default 5 seconds. */
  readonly timeout?: DurationInput | undefined
  /** How `inspect` names this process while it holds a key. Default `<hostname>:<pid>`. */
  readonly holder?: string | undefined
  /**
   * What sets this application's `downstreamKey`s apart from another's. Default: Redis's `keyPrefix`, or
   * `<schema>.<table>:` for a Postgres table other than `public.idempotency_keys`, and otherwise empty.
   */
  readonly downstreamPrefix?: string | undefined
}

/**
 * What the guard calls. Decorate it to watch or change every claim, or stub it in a test. To change what reaches the
 * store, give `make` another `backend` and the same `options`.
 *
 * @example
 * const logged: Storage.Service = { ...storage, claim: (request) => Effect.tap(storage.claim(request), Effect.log(request.key)) }
 */
export interface Service extends Records {
  /**
   * Gives a lease on the key, or the record in its way. It waits for up to `limits.wait` while the key is in flight
   * with the same input. Run it uninterruptibly, and settle the lease.
   */
  readonly claim: ClaimFunction
  /**
   * For a batch that has `waited` for a key in flight: ends when it should ask again, at the latest once it has waited
   * for `wait`. Both are in milliseconds.
   * @internal
   */
  readonly pause: (key: string, waited: number, wait: number) => Effect.Effect<void>
  /** The store's own operations. */
  readonly backend: Backend
  /** The options that this was made with. Their limits are the guard's defaults. */
  readonly options: Options
}

/** A value for the guard's `transaction` option, such as `PostgresStorage.transaction`. */
export interface OwnTransaction<Store> {
  readonly _tag: "OwnTransaction"
  /** The tag of the store that opens the transaction. */
  readonly store: Effect.Effect<Service, never, Store>
}

/** Where the guard keeps its records. A memory, Redis or Postgres Layer provides it, or `Storage.layer` over your store. */
export class Storage extends Context.Tag("effect-idempotency/Storage")<Storage, Service>() {}

/**
 * Adds batching, deadlines, renewal and retries to a backend. Closing the Scope gives running handlers their `grace`,
 * then waits for unsettled confirms until storage has recorded none for `timeout`.
 */
export const make = (backend: Backend, options: Options = {}): Effect.Effect<Service, never, Scope.Scope> =>
  Effect.gen(function* () {
    readLimits(options, defaultLimits)
    const holder = (options.holder ?? `${hostname()}:${process.pid}`).toWellFormed().replaceAll("\0", "")
    const engine = yield* makeEngine(backend, timeoutOf(options), holder)
    const pause: Service["pause"] = (key, waited, wait) => engine.waiters.pause(key, waited, wait)
    return { claim: yield* makeClaim(engine), pause, ...makeRecords(engine), backend, options: { ...options } }
  })

/**
 * A Storage Layer over a store of your own. Check it with the contract suite of `effect-idempotency/testing`.
 *
 * @example
 * Storage.layer(Effect.succeed({ execute: Storage.eachOperation({ claim, confirm, release }), inspect, list, forget }))
 */
export const layer = <E, R>(
  backend: Effect.Effect<Backend, E, R>,
  options?: Options
): Layer.Layer<Storage, E, Exclude<R, Scope.Scope>> =>
  Layer.scoped(
    Storage,
    Effect.flatMap(backend, (made) => make(made, options))
  )

/**
 * Looks a stored key up: why was this message skipped, or why is it stuck? A tier's `keyOf` gives the key, and so does
 * every error. `undefined`, the key of a keyless message, has no record.
 *
 * @example
 * const entry = yield* Storage.inspect(onOrder.keyOf({ id: "m-1" }))
 */
export const inspect = (key: string | undefined): Effect.Effect<Option.Option<Entry>, StorageError, Storage> =>
  key === undefined ? Effect.succeedNone : Effect.flatMap(Storage, (storage) => storage.inspect(key))

/**
 * The live records under a prefix of the stored key, a page at a time, in no promised order. It is not a snapshot, and
 * Redis can repeat a key.
 *
 * @example
 * Storage.list({ prefix: "idempotency:queue:billing:", state: "inFlight" })
 */
export const list = (filter?: Filter): Stream.Stream<Entry, StorageError, Storage> =>
  Stream.unwrap(Effect.map(Storage, (storage) => storage.list(filter)))

/**
 * Deletes a key's record, so that its next delivery runs the handler again, and says whether there was one.
 * A live claim is refused with `InFlight` unless `force` is set; its worker may then still be running.
 */
export const forget = (
  key: string | undefined,
  options?: ForgetOptions
): Effect.Effect<boolean, InFlight | StorageError, Storage> =>
  key === undefined ? Effect.succeed(false) : Effect.flatMap(Storage, (storage) => storage.forget(key, options))
