import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Exit from "effect/Exit"
import * as FiberRef from "effect/FiberRef"
import { dual } from "effect/Function"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { randomUUID } from "node:crypto"
import { type ClaimLost, InFlight, InvalidKey, KeyReused, type StorageError } from "./core/Errors.js"
import { type AnyPolicy, Call, currentCall, type Request, inputFor } from "./guard/Call.js"
import { finalError, toJson } from "./guard/codec.js"
import { runHandler } from "./guard/handlerFiber.js"
import { hasInnerFailure, reportTo } from "./guard/innerFailures.js"
import { digestKey } from "./core/key.js"
import { replay } from "./guard/replay.js"
import { scopedClaim } from "./guard/scopedClaim.js"
import { namespaceOf } from "./guard/Namespace.js"
import { noteRun, traced, warnNotStored } from "./guard/telemetry.js"
import { andThen } from "./compat/andThen.js"
import type * as O from "./guard/Options.js"
import type { Held, Processed, Unreadable } from "./core/Backend.js"
import { claimKey } from "./engine/ClaimLease.js"
import { type Found, Hold } from "./engine/Leases.js"
import { finalErrorMark, noOutcome, notStored } from "./core/outcome.js"
import { claimInTransaction } from "./engine/TransactionLease.js"

export type { Claimed, Key, Options, Outcome, Replayed } from "./guard/Options.js"

type AnyEffect<A = unknown> = Effect.Effect<A, unknown, unknown>
type AnyOptions = AnyPolicy &
  Pick<O.Options<never, never, unknown, never, unknown, unknown>, "name" | "key" | "fingerprint">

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
  enterWith(options, (call) => protocolWithOutcome(call, handler))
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
    Effect.flatMap(acquire(call), (found): AnyEffect => {
      if (found._tag === "Hold") return scopedClaim(call, found, { confirm, release })
      return Effect.map(replay(call, call.key!, found), (value) => ({ _tag: "Replayed", value }))
    })
  ) as Effect.Effect<never>

/**
 * Inside a handler: 32 hex digits, the same in every run of this key. Hand it to a payment provider or another service
 * as their idempotency key. In a keyless call it is random, and outside a guard a defect.
 */
export const downstreamKey: Effect.Effect<string> = Effect.flatMap(FiberRef.get(currentCall), (hold) =>
  hold === undefined || hold.isBatch
    ? Effect.dieMessage(
        "downstreamKey belongs to one message: it works inside a guarded handler, but not in Inbox.batch"
      )
    : Effect.succeed(
        (hold.downstreamKey ??= digestKey(hold.holds.downstreamPrefix + (hold.claimant.key ?? randomUUID())))
      )
)

/**
 * The whole protocol: acquire, then either run and settle, or replay.
 * @internal
 */
export const protocol = (call: Call, handler: AnyEffect): AnyEffect =>
  andThen(acquire(call), (found) => {
    if (found._tag !== "Hold") return replay(call, call.key!, found)
    noteRun(call)
    return runAndSettle(call, found, handler)
  })

const protocolWithOutcome = (call: Call, handler: AnyEffect): AnyEffect<O.Outcome<unknown>> =>
  andThen(protocol(call, handler), (value) => Exit.succeed({ value, replayed: call.replayed }))

/** Claims the key or finds it processed, waiting while it is in flight. Never succeeds for work that is not done. */
const acquire = (call: Call, waitingSince?: number): Effect.Effect<Hold | Processed | Unreadable, unknown> =>
  andThen(tryClaim(call), (found) => {
    if (found._tag === "Hold" || found._tag === "Unreadable") return Exit.succeed(found)
    const { holds, key = "" } = call
    if (found._tag === "Processed" && waitingSince !== undefined) holds.waiters.wakeAll(key)
    if (isReuse(call.fingerprint, found)) return Exit.fail(new KeyReused({ key }))
    if (found._tag === "Processed") return Exit.succeed(found)

    if (waitingSince === undefined) call.metrics.inFlight(1)
    const now = holds.background.now()
    const since = waitingSince ?? now
    const until = since + call.limits.wait
    if (now >= until) return Exit.fail(new InFlight({ key, retryAfter: retryAfter(found) }))
    return Effect.flatMap(call.restore(holds.waiters.pause(key, since, until)), () => acquire(call, since))
  })

const tryClaim = (call: Call): Effect.Effect<Hold | Found, StorageError> => {
  const { holds, key, transactions } = call
  if (key !== undefined) {
    return holds.claims.read(key, call, () =>
      transactions === undefined
        ? claimKey(holds, call, key)
        : claimInTransaction(transactions, call, call.failure !== undefined)
    )
  }
  if (transactions !== undefined) return claimInTransaction(transactions, call, call.failure !== undefined)
  const keyless = new Hold(holds, call, holds.background.now())
  holds.add(keyless)
  return Exit.succeed(keyless)
}

/** @internal */
export const isReuse = (fingerprint: string | undefined, record: Held | Processed): boolean =>
  fingerprint !== undefined && record.fingerprint !== undefined && fingerprint !== record.fingerprint

// A young run will probably end soon. An old one probably belongs to a dead worker, and ends when its claim lapses.
const retryAfter = ({ age, expiresIn }: Held): Duration.Duration =>
  Duration.millis(Math.ceil(Math.max(1, Math.min(Math.max(age, 1000), expiresIn, 300_000))))

/** @internal */
export const runAndSettle = (call: Call, hold: Hold, handler: AnyEffect): AnyEffect =>
  andThen(runHandler(call, (call.hold = hold), handler), (exit) => settle(call, hold, exit))

/** Confirms a success or a final error, and releases after anything else. The handler's own Exit comes out. */
const settle = (call: Call, hold: Hold, exit: Exit.Exit<unknown, unknown>): AnyEffect => {
  if (Exit.isSuccess(exit)) return andThen(confirm(call, hold, exit.value, false), () => exit)
  // Which message of a batch an error belongs to is known only once it has failed alone.
  const mayBeFinal = !(hold.isBatch && call.key === undefined) && !hasInnerFailure(hold)
  const error = mayBeFinal ? finalError(call.failure, exit.cause) : Option.none()
  if (Option.isSome(error)) return andThen(confirm(call, hold, error.value, true), () => exit)
  const lost = Cause.isInterrupted(exit.cause) ? hold.lost() : undefined
  return andThen(release(call, hold), (): AnyEffect => (lost === undefined ? exit : Exit.fail(lost)))
}

/** The work is done, so the key is confirmed even where its result cannot be stored. */
const confirm = (
  call: Call,
  hold: Hold,
  value: unknown,
  isFinalError: boolean
): Effect.Effect<void, ClaimLost | StorageError> => {
  const codec = isFinalError ? call.failure : call.success
  if (codec === undefined || call.key === undefined) return hold.confirm(noOutcome, isFinalError)
  let problem: string | undefined
  const confirmed = hold.confirm(() => {
    const json = toJson(codec, value, call.limits.maxResultBytes)
    if (Either.isLeft(json)) problem = json.left
    return (isFinalError ? finalErrorMark : "") + (Either.isRight(json) ? json.right : notStored)
  }, isFinalError)
  return andThen(confirmed, () => (problem === undefined ? Exit.void : warnNotStored(call, problem)))
}

const release = (call: Call, hold: Hold): Effect.Effect<void> => {
  if (call.key !== undefined) call.metrics.releases(1)
  return hold.release()
}

/**
 * Starts a call. It is uninterruptible except where it waits, so that no claim is left without a settlement.
 * @internal
 */
export const enter = (toRequest: () => Request | InvalidKey, body: (call: Call) => AnyEffect): AnyEffect =>
  Effect.uninterruptibleMask((restore) => {
    const request = toRequest()
    if (request instanceof InvalidKey) return refuse(request)
    const call = new Call(request, restore)
    const run = traced(call, body)
    return call.outer === undefined ? run : reportTo(call.outer, call.key ?? "", run, () => call.hold)
  })

const refuse = (error: InvalidKey): AnyEffect =>
  Effect.flatMap(FiberRef.get(currentCall), (outer) =>
    outer === undefined ? Exit.fail(error) : reportTo(outer, error.key, Exit.fail(error), () => undefined)
  )

/** @internal */
export const guard = (request: Request, handler: AnyEffect): AnyEffect =>
  enter(
    () => request,
    (call) => protocol(call, handler)
  )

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
