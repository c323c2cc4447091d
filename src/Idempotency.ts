import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import { dual } from "effect/Function"
import type * as Scope from "effect/Scope"
import { randomUUID } from "node:crypto"
import type { ClaimLost, InvalidKey } from "./core/Errors.js"
import { digestKey } from "./core/key.js"
import { acquire, enter } from "./guard/acquire.js"
import { type Call, type CallInput, currentCall, inputFor } from "./guard/Call.js"
import { namespaceOf } from "./guard/Namespace.js"
import type * as O from "./guard/Options.js"
import type { AnyEffect } from "./guard/Options.js"
import type { AnyPolicy } from "./guard/policy.js"
import { scopedClaim } from "./guard/scopedClaim.js"
import { runAndSettle } from "./guard/settle.js"

export type { Claimed, Key, Options, Outcome, Replayed } from "./guard/Options.js"

type AnyOptions = AnyPolicy &
  Pick<O.Options<never, never, unknown, never, unknown, unknown>, "name" | "key" | "fingerprint">

/**
 * The protocol. `acquire` claims the key, and waits for up to `wait` while another run holds it. Then one of these holds:
 *
 * - The key is processed. The stored result or final error is replayed, and the handler does not run.
 * - It is still in flight, or was used with another input. The call fails with `InFlight` or `KeyReused`.
 * - The call has a lease, which Storage renews while the handler runs. A success or a final error is confirmed. Any
 *   other end releases the key, so that a retry can run.
 */
const protocol = (call: Call, handler: AnyEffect): AnyEffect =>
  acquire(call, (lease) => runAndSettle(call, lease, handler))

/**
 * How every tier enters the guard. A misuse in `toInput` is a defect of the call, and not of the code that builds it.
 * @internal
 */
export const guard = (toInput: () => CallInput | InvalidKey, handler: AnyEffect): AnyEffect =>
  enter(toInput, (call) => protocol(call, handler))

/**
 * Makes a handler take effect once, however often its message arrives. A duplicate of a processed key gets the stored
 * result; a duplicate of a key in flight waits for it; a failure frees the key for the retry.
 *
 * A handler that dies after an outside call repeats that call on retry: pass `downstreamKey` to the other system.
 *
 * @example
 * charge(order).pipe(withIdempotency({ name: "charge", key: order.id, success: Receipt }))
 */
export const withIdempotency: O.Guard<false> = dual(2, (handler: AnyEffect, options: AnyOptions) =>
  enterWith(options, (call) => protocol(call, handler))
)

/** `withIdempotency`, but the result also says whether it is a replay. */
export const withOutcome: O.Guard<true> = dual(2, (handler: AnyEffect, options: AnyOptions) =>
  enterWith(options, (call) => Effect.map(protocol(call, handler), (value) => ({ value, replayed: call.replayed })))
)

/**
 * The guard, taken apart: claim now, confirm when the work is done. Closing the Scope releases an unconfirmed claim.
 * The work runs on the caller's fiber, so there is no `grace`, and a lost claim shows in `lost` and in `confirm`.
 *
 * @example
 * const claim = yield* Idempotency.claim({ name: "import", key: file.id })
 * if (claim._tag === "Claimed") yield* importRows(file).pipe(Effect.zipRight(claim.confirm()))
 */
export const claim = <
  S extends O.AnySchema = never,
  F extends O.AnySchema = never,
  P = never,
  T extends O.TransactionChoice = never,
  KE = never,
  KR = never
>(
  options: O.Options<S, F, P, T, KE, KR>
): Effect.Effect<
  O.Claimed<O.Result<S>, F["Type"]> | O.Replayed<O.Result<S>>,
  Exclude<O.Failure<S, F, P>, ClaimLost> | KE,
  O.Requirements<T> | KR | Scope.Scope
> =>
  enterWith(options, (call) =>
    Effect.map(
      acquire(call, (lease) => scopedClaim(call, lease)),
      (value) => (call.replayed ? { _tag: "Replayed", value } : value)
    )
  ) as Effect.Effect<never>

/**
 * Inside a handler: 32 hex digits, the same in every run of this key. Hand it to a payment provider or another service
 * as their idempotency key. In a keyless call it is random, and outside a guard a defect.
 */
export const downstreamKey: Effect.Effect<string> = Effect.flatMap(FiberRef.get(currentCall), (call) => {
  if (call === undefined || call.batch !== undefined) {
    return Effect.dieMessage(
      "downstreamKey belongs to one message: it works inside a guarded handler, but not in Inbox.batch"
    )
  }
  const prefix = call.store.options.downstreamPrefix ?? call.store.backend.keyPrefix ?? ""
  return Effect.succeed((call.downstreamKey ??= digestKey(prefix + (call.key ?? randomUUID()))))
})

const enterWith = (options: AnyOptions, body: (call: Call) => AnyEffect): AnyEffect => {
  const { key } = options
  if (typeof key !== "string" && Effect.isEffect(key)) {
    return Effect.flatMap(key, (given) => enterWith({ ...options, key: given as O.Key }, body))
  }
  return enter(() => {
    const namespace = namespaceOf("effect", options.name)
    return inputFor(namespace, options, namespace.key(key), options.fingerprint)
  }, body)
}
