import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { InvalidKey } from "../core/Errors.js"
import { inputFor } from "../guard/Call.js"
import type { Namespace } from "../guard/Namespace.js"
import { type AnyPolicy, checkPolicy } from "../guard/policy.js"
import { guard } from "../Idempotency.js"
import type { Guarded } from "./MessageOptions.js"

export type AnyHandler<M = unknown> = (message: M) => Effect.Effect<unknown, unknown, unknown>
export type AnyGuarded = Guarded<unknown, unknown, unknown, unknown>

/** A message tier's options without their type parameters. */
export interface AnyOptions extends AnyPolicy {
  readonly key?: ((message: unknown) => unknown) | undefined
  readonly source?: ((message: unknown) => unknown) | null | undefined
  readonly fingerprint?: ((message: unknown) => unknown) | null | undefined
  readonly unsafeDropInFlight?: boolean | undefined
}

type Fields = { readonly id?: unknown; readonly source?: unknown } | null | undefined

/** How a tier gets from a message to its stored key. */
export const keyReader = (
  namespace: Namespace,
  options: AnyOptions
): ((message: unknown) => string | undefined | InvalidKey) => {
  const { key = (message) => (message as Fields)?.id, source = (message) => (message as Fields)?.source } = options
  return (message) => namespace.keyFrom(source?.(message), key(message))
}

/** The bare guard takes values where a tier takes functions, which makes this an easy slip. */
export const checkFunctions = (options: Readonly<Record<string, unknown>>): void => {
  for (const [option, value] of Object.entries(options)) {
    if (value === undefined || (value === null && option !== "key") || typeof value === "function") continue
    throw new TypeError(`${option} must be a function of the message`)
  }
}

export const orThrow = (key: string | undefined | InvalidKey): string | undefined => {
  if (typeof key === "object") throw key
  return key
}

/** Puts a handler behind the guard. Bad options throw here, at start-up, rather than at the first message. */
export const guardMessages = (namespace: Namespace, handler: AnyHandler, options: AnyOptions): AnyGuarded => {
  checkPolicy(options)
  const { fingerprint, unsafeDropInFlight } = options
  checkFunctions({ key: options.key, source: options.source, fingerprint })
  const policy = unsafeDropInFlight === true ? { ...options, wait: Duration.zero } : options
  const readKey = keyReader(namespace, options)
  const onInFlight = unsafeDropInFlight === true ? Effect.void : undefined
  const guarded: AnyHandler = (message) =>
    guard(
      () => inputFor(namespace, policy, readKey(message), fingerprint?.(message), onInFlight),
      Effect.suspend(() => handler(message))
    )
  return Object.assign(guarded, { keyOf: (message: unknown) => orThrow(readKey(message)) })
}
