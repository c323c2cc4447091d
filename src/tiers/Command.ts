import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { dual, identity } from "effect/Function"
import { andThen } from "../compat/andThen.js"
import type { InvalidKey } from "../core/Errors.js"
import { inputFor } from "../guard/Call.js"
import { namespaceOf } from "../guard/Namespace.js"
import type {
  AnyEffect,
  AnySchema,
  Failure,
  Key,
  Policy,
  Requirements,
  Result,
  Returnable,
  TransactionChoice
} from "../guard/Options.js"
import { type AnyPolicy, checkPolicy } from "../guard/policy.js"
import { guard } from "../Idempotency.js"
import { type AnyHandler, checkFunctions, orThrow } from "./guardMessages.js"
import type { KeyUnless } from "./MessageOptions.js"

/** A key that comes from around the command, such as `HttpTier.requestKey`. */
export interface AmbientKey<E, R> {
  /** Reads the key. */
  readonly read: Effect.Effect<Key, E, R>
  /** Wraps each guarded call that uses the key, and is told the stored key. */
  readonly use: <A, E2, R2>(storedKey: string, call: Effect.Effect<A, E2, R2>) => Effect.Effect<A, E2, R2 | R>
}

/** The command tier's options. */
export interface Options<
  C,
  S extends AnySchema,
  F extends AnySchema,
  P,
  T extends TransactionChoice,
  KE,
  KR,
  PE,
  PR
> extends Policy<S, F, T> {
  /** Which command this is. `null` opts out. */
  readonly name: string | null
  /** The authenticated caller, so that one caller never gets another's result. `null` if there is only one. */
  readonly principal: ((command: C) => string | Effect.Effect<string, PE, PR>) | Effect.Effect<string, PE, PR> | null
  /** The command's key, or `HttpTier.requestKey`. Default: its `idempotencyKey`. Without a key it runs unguarded. */
  readonly key?: ((command: C) => Key) | AmbientKey<KE, KR> | undefined
  /** The input. The same key with another input fails with `KeyReused`. Default: the whole command. `null` turns it off. */
  readonly fingerprint?: P & (((command: C) => unknown) | null)
}

/** A command handler behind the guard. */
export interface Guarded<C, A, E, R> {
  (command: C): Effect.Effect<A, E, R>
  /**
   * The stored key, for `Storage.inspect` and `Storage.forget`: of a command, or of a `{ idempotencyKey }` alone.
   * Where the principal comes from an Effect, or from a field that you do not have, give it. Throws `InvalidKey`.
   */
  readonly keyOf: (command: C | { readonly idempotencyKey: string }, principal?: string) => string | undefined
}

type Fingerprinted<P> = [P] extends [null] ? null : true

/** The two ways to guard a command handler: in a pipe, or with the handler first. */
export interface CommandGuard {
  <
    C = { readonly idempotencyKey?: Key },
    S extends AnySchema = never,
    F extends AnySchema = never,
    P = unknown,
    T extends TransactionChoice = never,
    KE = never,
    KR = never,
    PE = never,
    PR = never
  >(
    options: Options<C, S, F, P, T, KE, KR, PE, PR> & KeyUnless<NoInfer<C>, "idempotencyKey">
  ): <A extends Returnable<S>, E, R>(
    handler: (command: C) => Effect.Effect<A, E, R>
  ) => Guarded<C, Result<S>, E | KE | PE | Failure<S, F, Fingerprinted<P>>, R | KR | PR | Requirements<T>>
  <
    C,
    A extends Returnable<S>,
    E,
    R,
    S extends AnySchema = never,
    F extends AnySchema = never,
    P = unknown,
    T extends TransactionChoice = never,
    KE = never,
    KR = never,
    PE = never,
    PR = never
  >(
    handler: (command: C) => Effect.Effect<A, E, R>,
    options: Options<C, S, F, P, T, KE, KR, PE, PR> & KeyUnless<NoInfer<C>, "idempotencyKey">
  ): Guarded<C, Result<S>, E | KE | PE | Failure<S, F, Fingerprinted<P>>, R | KR | PR | Requirements<T>>
}

interface AnyOptions extends AnyPolicy {
  readonly name: string | null
  readonly principal: ((command: unknown) => unknown) | AnyEffect | null
  readonly key?: ((command: unknown) => unknown) | AmbientKey<unknown, unknown> | undefined
  readonly fingerprint?: ((command: unknown) => unknown) | null | undefined
}

const usualKey = (command: unknown): unknown =>
  (command as { readonly idempotencyKey?: unknown } | undefined)?.idempotencyKey

/**
 * Guards a command by the key that its caller chose. A repeat gets the first result; the same key with another command
 * fails with `KeyReused`. Fields that change between attempts, such as a timestamp, need a `fingerprint` without them.
 *
 * @example
 * const pay = CommandTier.withIdempotency(charge, { name: "pay", principal: (command) => command.userId, success: Receipt })
 */
export const withIdempotency: CommandGuard = dual(2, (handler: AnyHandler, options: AnyOptions) => {
  checkPolicy(options)
  const { fingerprint = identity, key = usualKey, principal } = options
  if (principal !== null && typeof principal !== "function" && !Effect.isEffect(principal)) {
    throw new TypeError(
      "principal must name the authenticated caller, as a function or an Effect, or be null if there is only one"
    )
  }
  const namespace = namespaceOf("command", options.name)
  const ambient = typeof key === "object" && Effect.isEffect(key?.read) ? key : undefined
  checkFunctions({ key: ambient === undefined ? key : undefined, fingerprint })
  const keyIn = typeof key === "function" ? key : usualKey
  // A Context.Tag is both an Effect and a class.
  const ask = principal === null || Effect.isEffect(principal) ? undefined : principal
  const callerOf = (command: unknown): unknown => (ask === undefined ? principal : ask(command))
  const storedKey = (caller: unknown, given: unknown): string | undefined | InvalidKey =>
    principal === null ? namespace.key(given) : namespace.keyFor(caller, given)

  const run = (command: unknown, toKey: () => string | undefined | InvalidKey): AnyEffect =>
    guard(
      () => inputFor(namespace, options, toKey(), fingerprint?.(command)),
      Effect.suspend(() => handler(command))
    )

  const guarded: AnyHandler = (command) =>
    Effect.suspend(() => {
      const found = callerOf(command)
      return andThen(typeof found !== "string" && Effect.isEffect(found) ? found : Exit.succeed(found), (caller) => {
        if (ambient === undefined) return run(command, () => storedKey(caller, keyIn(command)))
        return Effect.flatMap(ambient.read, (given) => {
          const key = storedKey(caller, given)
          const call = run(command, () => key)
          return typeof key === "string" ? ambient.use(key, call) : call
        })
      })
    })

  const keyOf = (command: unknown, given?: string): string | undefined => {
    const caller = given ?? callerOf(command)
    if (Effect.isEffect(caller))
      throw new TypeError("This command's principal comes from an Effect: give it to keyOf as the second argument")
    return orThrow(storedKey(caller, keyIn(command)))
  }
  return Object.assign(guarded, { keyOf })
})
