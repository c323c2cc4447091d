import type * as Effect from "effect/Effect"
import type { InFlight } from "../core/Errors.js"
import type {
  AnySchema,
  Failure,
  Key,
  Policy,
  Requirements,
  Result,
  Returnable,
  TransactionChoice
} from "../guard/Options.js"

/** How a message is identified. */
export interface Identity<M, P, K extends Key> {
  /** The message's key. Default: its `id`. `undefined` or `null` runs the handler unguarded. */
  readonly key?: ((message: M) => K) | undefined
  /** The input. The same key with another input fails with `KeyReused`. Default: none. */
  readonly fingerprint?: ((message: M) => P) | null | undefined
}

/** Whose ids these are. */
export interface Sourced<M> {
  /** Who produced the message: two sources may use one id. Default: its `source`. `null` ignores it. */
  readonly source?: ((message: M) => Key) | null | undefined
}

/** Giving up the wait for a run in flight. */
export interface Droppable<D extends boolean, S extends AnySchema> {
  /** A duplicate in flight succeeds at once, without running. If the first run then fails, the message is lost. */
  readonly unsafeDropInFlight?: ([S] extends [never] ? D : false) | undefined
}

type Lacking<M, Field extends string> = M extends unknown
  ? Field extends keyof M
    ? M[Field] extends Key
      ? never
      : true
    : true
  : never

/** Demands `key` where the message has no text in the usual field. */
export type KeyUnless<M, Field extends string> = [Lacking<M, Field>] extends [never]
  ? unknown
  : { readonly key: object }

type Unfit<Source> = unknown extends Source ? never : Exclude<Source, Key>
type UnfitSource<M> = M extends unknown ? ("source" extends keyof M ? Unfit<M["source"]> : never) : never

/** Demands `source` where the message's own is not text, and would make every message an `InvalidKey`. */
type SourceUnless<M> = [UnfitSource<M>] extends [never] ? unknown : { readonly source: object | null }

/** A handler behind the guard. */
export interface Guarded<M, A, E, R, Lookup = M> {
  (message: M): Effect.Effect<A, E, R>
  /** The message's stored key, for `Storage.inspect` and `Storage.forget`; none if it is keyless. Throws `InvalidKey`. */
  readonly keyOf: (message: Lookup) => string | undefined
}

/** With the default key, an id is all that `keyOf` needs. */
export type Lookup<M, K> = [K] extends [never] ? M | { readonly id: string; readonly source?: string | undefined } : M

/** The options that each message tier adds to the guard's. */
export interface Extras<M, S extends AnySchema, D extends boolean> {
  readonly queue: Sourced<M> &
    SourceUnless<NoInfer<M>> &
    Droppable<D, S> & {
      /** Who consumes the message, so that two consumers of one message each run. `null` opts out. */
      readonly subscriber: string | null
    }
  readonly event: Droppable<D, S> & {
    /** Which handler this is, so that two handlers of one event each run. `null` opts out. */
    readonly name: string | null
  }
  readonly inbox: Sourced<M> &
    SourceUnless<NoInfer<M>> & {
      /** Which handler this is, so that two handlers of one message each run. `null` opts out. */
      readonly name: string | null
      /** The inbox always runs in a transaction of its own. */
      readonly transaction?: undefined
    }
}

/** The tiers that take a key from a message's `id`. */
export type MessageTier = keyof Extras<never, never, never>

/** All the options of a message tier. */
export type MessageOptions<
  Tier extends MessageTier,
  M,
  S extends AnySchema = never,
  F extends AnySchema = never,
  P = never,
  T extends TransactionChoice = never,
  K extends Key = never,
  D extends boolean = false
> = Policy<S, F, T> & Identity<M, P, K> & Extras<M, S, D>[Tier] & KeyUnless<NoInfer<M>, "id">

/** The errors that a message tier adds. */
export type MessageFailure<S extends AnySchema, F extends AnySchema, P, D extends boolean> = [D] extends [true]
  ? Exclude<Failure<S, F, P>, InFlight>
  : Failure<S, F, P>

/** The two ways to guard a message handler: in a pipe, or with the handler first. */
export interface MessageGuard<Tier extends MessageTier, Needs = never> {
  <
    M = { readonly id?: Key },
    S extends AnySchema = never,
    F extends AnySchema = never,
    P = never,
    T extends TransactionChoice = never,
    K extends Key = never,
    D extends boolean = false
  >(
    options: MessageOptions<Tier, M, S, F, P, T, K, D>
  ): <A extends Returnable<S>, E, R>(
    handler: (message: M) => Effect.Effect<A, E, R>
  ) => Guarded<M, Result<S>, E | MessageFailure<S, F, P, D>, R | Needs | Requirements<T>, Lookup<M, K>>
  <
    M,
    A extends Returnable<S>,
    E,
    R,
    S extends AnySchema = never,
    F extends AnySchema = never,
    P = never,
    T extends TransactionChoice = never,
    K extends Key = never,
    D extends boolean = false
  >(
    handler: (message: M) => Effect.Effect<A, E, R>,
    options: MessageOptions<Tier, M, S, F, P, T, K, D>
  ): Guarded<M, Result<S>, E | MessageFailure<S, F, P, D>, R | Needs | Requirements<T>, Lookup<M, K>>
}
