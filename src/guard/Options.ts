import type * as Effect from "effect/Effect"
import type * as Schema from "effect/Schema"
import type { ClaimLost, InFlight, InvalidKey, KeyReused, ResultUnavailable, StorageError } from "../core/Errors.js"
import type { LimitOptions } from "../core/limits.js"
import type { OwnTransaction, Storage } from "../Storage.js"

/** A key. `undefined` and `null` mean no deduplication: the handler runs and storage is not touched. */
export type Key = string | undefined | null

/** Any Schema that needs no services. */
export interface AnySchema {
  readonly Type: unknown
  readonly Encoded: unknown
  readonly Context: never
}

/** A handler, or a call, without its type parameters. */
export type AnyEffect<A = unknown> = Effect.Effect<A, unknown, unknown>

/** How the guard relates to SQL transactions. */
export type TransactionChoice = OwnTransaction<unknown> | "outside"

type NotJson =
  | Date
  | bigint
  | symbol
  | ArrayBufferView
  | ReadonlyMap<unknown, unknown>
  | ReadonlySet<unknown>
  | Function

// Six levels down, which also ends a recursive type. What lies deeper, or is unknown, is checked at run time.
type NotJsonIn<I, Depth extends ReadonlyArray<0> = []> = unknown extends I
  ? never
  : Depth["length"] extends 6
    ? never
    : I extends string | number | boolean | null | undefined | void
      ? never
      : I extends NotJson
        ? I
        : I extends ReadonlyArray<infer Item>
          ? NotJsonIn<Item, [...Depth, 0]>
          : { [Name in keyof I]-?: NotJsonIn<I[Name], [...Depth, 0]> }[keyof I]

type JsonEncoded<S extends AnySchema> = [NotJsonIn<S["Encoded"]>] extends [never]
  ? unknown
  : "This Schema must encode to JSON: use Schema.Date, Schema.BigInt, Schema.Uint8ArrayFromBase64 and the like"

/** The options that the guard and every tier share. */
export interface Policy<S extends AnySchema, F extends AnySchema, T extends TransactionChoice> extends LimitOptions {
  /** A Schema with a JSON encoding. The result is stored, and duplicates get it back. Without it, return `void`. */
  readonly success?: (S & JsonEncoded<S>) | undefined
  /** A Schema of final errors, such as a declined card: stored and replayed. Every other failure releases the key. */
  readonly failure?: (F & JsonEncoded<F>) | undefined
  /**
   * `PostgresStorage.transaction` commits the marker with the handler's writes. `"outside"` keeps the marker whatever an
   * enclosing transaction does. With neither, a guard inside `sql.withTransaction` is a defect.
   */
  readonly transaction?: T | undefined
}

/** The guard's options. */
export interface Options<
  S extends AnySchema = never,
  F extends AnySchema = never,
  P = never,
  T extends TransactionChoice = never,
  KE = never,
  KR = never
> extends Policy<S, F, T> {
  /** Which operation this is, so that "charge" and "email" of one order each run. `null` opts out. */
  readonly name: string | null
  /** What identifies the message: 1 to 1,024 bytes of text, or an Effect of it. `undefined` or `null` runs unguarded. */
  readonly key: Key | Effect.Effect<Key, KE, KR>
  /** The input. The same key with another input fails with `KeyReused`. Property order does not matter. */
  readonly fingerprint?: P
}

/** What a guarded handler returns: the type of `success`, or `void`. */
export type Result<S extends AnySchema> = [S] extends [never] ? void : Schema.Schema.Type<S>

/** What a handler may return. Plain `void` would not do: TypeScript lets every Effect pass for an `Effect<void>`. */
export type Returnable<S extends AnySchema> = [S] extends [never] ? void | undefined : Schema.Schema.Type<S>

/** The errors that a guard with these options can add. */
export type Failure<S extends AnySchema, F extends AnySchema, P> =
  | InFlight
  | StorageError
  | ClaimLost
  | InvalidKey
  | F["Type"]
  | ([S | F] extends [never] ? never : ResultUnavailable)
  | ([P] extends [null | undefined] ? never : KeyReused)

/** The services that a guard with these options needs. */
export type Requirements<T extends TransactionChoice> =
  | Storage
  | (T extends OwnTransaction<infer Store> ? Store : never)

/** A result, and whether it came from this run or from storage. */
export interface Outcome<A> {
  /** The handler's result. */
  readonly value: A
  /** True if the handler was skipped. */
  readonly replayed: boolean
}

/** This caller holds the key. Closing the Scope releases it, unless it was confirmed. */
export interface Claimed<A, E> {
  readonly _tag: "Claimed"
  /** Marks the key processed, with the result that duplicates will get. */
  readonly confirm: (value: A) => Effect.Effect<void, ClaimLost | StorageError>
  /** Marks the key processed, with a final error that duplicates will get. */
  readonly confirmFailure: (error: E) => Effect.Effect<void, ClaimLost | StorageError>
  /** Fails once the claim is lost or `maxRun` has passed. Fork long work with `Effect.forkScoped`, and race its join against this. */
  readonly lost: Effect.Effect<never, ClaimLost>
}

/** The key is processed already. */
export interface Replayed<A> {
  readonly _tag: "Replayed"
  /** The stored result. */
  readonly value: A
}

type Returned<S extends AnySchema, WithOutcome extends boolean> = WithOutcome extends true
  ? Outcome<Result<S>>
  : Result<S>

/** The two ways to call `withIdempotency` and `withOutcome`: in a pipe, or with the handler first. */
export interface Guard<WithOutcome extends boolean> {
  <
    S extends AnySchema = never,
    F extends AnySchema = never,
    P = never,
    T extends TransactionChoice = never,
    KE = never,
    KR = never
  >(
    options: Options<S, F, P, T, KE, KR>
  ): <A extends Returnable<S>, E, R>(
    handler: Effect.Effect<A, E, R>
  ) => Effect.Effect<Returned<S, WithOutcome>, E | KE | Failure<S, F, P>, R | KR | Requirements<T>>
  <
    A extends Returnable<S>,
    E,
    R,
    S extends AnySchema = never,
    F extends AnySchema = never,
    P = never,
    T extends TransactionChoice = never,
    KE = never,
    KR = never
  >(
    handler: Effect.Effect<A, E, R>,
    options: Options<S, F, P, T, KE, KR>
  ): Effect.Effect<Returned<S, WithOutcome>, E | KE | Failure<S, F, P>, R | KR | Requirements<T>>
}
