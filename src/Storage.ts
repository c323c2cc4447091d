import * as Context from "effect/Context"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { hostname } from "node:os"
import { InFlight, type StorageError } from "./core/Errors.js"
import { type DurationInput, toMillis } from "./core/options.js"
import type { Backend, State, StoredRecord } from "./core/Backend.js"
import { Background } from "./engine/Background.js"
import { Holds } from "./engine/Engine.js"
import { defaultLimits, type LimitOptions, readLimits } from "./core/limits.js"
import { type Outcome, parseOutcome } from "./core/outcome.js"
import type { Reader } from "./engine/SharedReads.js"

export * from "./core/Backend.js"
export type { Outcome }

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

/** A backend with the shared policy on top. To wrap one, give `make` a changed `backend` and the same `options`. */
export interface Service {
  /** The store's own operations. */
  readonly backend: Backend
  /** The options that this was made with. */
  readonly options: Options
  /** The guard's way in. Not for applications. */
  readonly holds: Holds
}

/** Where the guard keeps its records. A memory, Redis or Postgres Layer provides it, or `Storage.layer` over your store. */
export class Storage extends Context.Tag("effect-idempotency/Storage")<Storage, Service>() {}

/**
 * Adds batching, deadlines, renewal and retries to a backend. Closing the Scope gives running handlers their `grace`,
 * then waits for unsettled confirms until storage has recorded none for `timeout`.
 */
export const make = (backend: Backend, options: Options = {}): Effect.Effect<Service, never, Scope.Scope> =>
  Effect.gen(function* () {
    const background = new Background(yield* Effect.runtime<never>(), yield* Effect.clock)
    const holds = new Holds(backend, background, {
      defaults: readLimits(options, defaultLimits),
      timeout: timeoutOf(options),
      holder: (options.holder ?? `${hostname()}:${process.pid}`).toWellFormed().replaceAll("\0", ""),
      downstreamPrefix: options.downstreamPrefix ?? backend.keyPrefix ?? ""
    })
    yield* Effect.addFinalizer(() => holds.close())
    return { backend, options, holds }
  })

/** @internal */
export const timeoutOf = (options: Options): number => toMillis("timeout", options.timeout ?? "5 seconds")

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

/** What storage knows about a key. */
export interface Entry {
  /** The stored key. */
  readonly key: string
  /** In flight, processed, or in a format that this version cannot read. */
  readonly state: State
  /** When it entered that state, on the store's clock. */
  readonly since: Date | undefined
  /** When the claim or the retention lapses; none for a key that is kept for ever. */
  readonly expiresAt: Date | undefined
  /** The process that holds a key in flight. */
  readonly holder: string | undefined
  /** The digest of the input, if one was given. */
  readonly fingerprint: string | undefined
  /** What a processed key replays. */
  readonly outcome: Outcome | undefined
}

const toEntry = ({ expiresAt, fingerprint, holder, key, outcome, since, state }: StoredRecord): Entry => ({
  key,
  state,
  since: since === undefined ? undefined : new Date(since),
  expiresAt: expiresAt === undefined ? undefined : new Date(expiresAt),
  holder,
  fingerprint,
  outcome: outcome === undefined ? undefined : parseOutcome(outcome)
})

const asReader = <A>(
  read: (storage: Service, reader: Reader) => Effect.Effect<A, StorageError>
): Effect.Effect<A, StorageError, Storage> =>
  Effect.uninterruptibleMask((restore) => Effect.flatMap(Storage, (storage) => read(storage, { restore })))

const ask = <A>(
  operation: "list" | "forget",
  key: string,
  question: (backend: Backend) => Effect.Effect<A, unknown>
): Effect.Effect<A, StorageError, Storage> =>
  asReader(({ backend, holds }, reader) => holds.questions.ask(reader, operation, key, () => question(backend)))

/**
 * Looks a stored key up: why was this message skipped, or why is it stuck? A tier's `keyOf` gives the key, and so does
 * every error. `undefined`, the key of a keyless message, has no record.
 *
 * @example
 * const entry = yield* Storage.inspect(onOrder.keyOf({ id: "m-1" }))
 */
export const inspect = (key: string | undefined): Effect.Effect<Option.Option<Entry>, StorageError, Storage> =>
  key === undefined
    ? Effect.succeedNone
    : asReader(({ backend, holds: { inspections, questions } }, reader) =>
        inspections.read(key, reader, () => questions.ask(reader, "inspect", key, () => backend.inspect(key)))
      ).pipe(Effect.map((record) => Option.map(Option.fromNullable(record), toEntry)))

// An entry holds its parsed result, and a store inside this process gives all its records in one page.
const entriesAtOnce = 64

/**
 * The live records under a prefix of the stored key, a page at a time, in no promised order. It is not a snapshot, and
 * Redis can repeat a key.
 *
 * @example
 * Storage.list({ prefix: "idempotency:queue:billing:", state: "inFlight" })
 */
export const list = (
  filter: { readonly prefix?: string | undefined; readonly state?: State | undefined } = {}
): Stream.Stream<Entry, StorageError, Storage> => {
  const { prefix = "idempotency:", state } = filter
  return Stream.paginateEffect(undefined as string | undefined, (cursor) =>
    ask("list", prefix, (backend) => backend.list({ prefix, state, cursor })).pipe(
      Effect.map((page) => {
        const records = page.records.filter((record) => state === undefined || record.state === state)
        return [records, Option.fromNullable(page.cursor)] as const
      })
    )
  ).pipe(
    Stream.flatMap((records) => Stream.rechunk(Stream.fromIterable(records), entriesAtOnce)),
    Stream.map(toEntry)
  )
}

/**
 * Deletes a key's record, so that its next delivery runs the handler again, and says whether there was one.
 * A live claim is refused with `InFlight` unless `force` is set; its worker may then still be running.
 */
export const forget = (
  key: string | undefined,
  options: { readonly force?: boolean | undefined } = {}
): Effect.Effect<boolean, InFlight | StorageError, Storage> =>
  Effect.gen(function* () {
    if (key === undefined) return false
    const force = options.force === true
    const { holds } = yield* Storage
    const local = holds.get(key)
    const answer = yield* ask("forget", key, (backend) => backend.forget(key, force))
    if (answer === "inFlight") return yield* new InFlight({ key, retryAfter: Duration.seconds(1), operation: "forget" })
    if (force) local?.stop("taken")
    return answer === "forgotten"
  })
