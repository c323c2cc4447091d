import * as Context from "effect/Context"
import * as Fiber from "effect/Fiber"
import * as FiberId from "effect/FiberId"
import * as FiberRef from "effect/FiberRef"
import { identity } from "effect/Function"
import { globalValue } from "effect/GlobalValue"
import * as Option from "effect/Option"
import type * as Tracer from "effect/Tracer"
import { type AnyFiber, microsOf } from "../compat/fibers.js"
import type { ClaimLost, InvalidKey } from "../core/Errors.js"
import { digestOf } from "../core/fingerprint.js"
import type { Caller, ClaimRequest, Metrics, Restore, Wanted } from "../core/Lease.js"
import { readLimits } from "../core/limits.js"
import { type Service, Storage } from "../Storage.js"
import { type Codec, codecOf } from "./codec.js"
import { type Graced, graceLeft } from "./grace.js"
import type { Namespace } from "./Namespace.js"
import type { AnyEffect } from "./Options.js"
import { type AnyPolicy, type Settings, settingsOf, transactionStoreFor } from "./policy.js"

/** What a tier asks the guard for. */
export interface CallInput {
  readonly namespace: Namespace
  readonly policy: AnyPolicy
  /** The stored key; none for a keyless call. */
  readonly key: string | undefined
  /** The input itself; `undefined` and `null` mean none. */
  readonly fingerprint: unknown
  readonly batch?: ReadonlyArray<Wanted> | undefined
  /** What a duplicate of a key in flight gets in place of `InFlight`. */
  readonly onInFlight?: AnyEffect | undefined
}

export const inputFor = (
  namespace: Namespace,
  policy: AnyPolicy,
  key: string | undefined | InvalidKey,
  fingerprint: unknown,
  onInFlight?: AnyEffect
): CallInput | InvalidKey => (typeof key === "object" ? key : { namespace, policy, key, fingerprint, onInFlight })

/** The innermost guard around the running code. A handler's forks inherit it, and every copy of this package sees it. */
export const currentCall: FiberRef.FiberRef<Call | undefined> = globalValue("effect-idempotency/currentCall", () =>
  FiberRef.unsafeMake<Call | undefined>(undefined, { join: identity })
)

/** One guarded call: its input, checked and resolved against its caller's context, and how far it has come. */
export class Call implements Caller, Graced {
  readonly key: string | undefined
  /** Whether it claims several messages of a batch at once. */
  readonly isGroup: boolean
  readonly request: ClaimRequest
  readonly storage: Service
  /** The Storage that keeps its record: `storage`, or the one that opens its transaction. */
  readonly store: Service
  readonly settings: Settings
  readonly policy: AnyPolicy
  readonly onInFlight: AnyEffect | undefined
  readonly success: Codec | undefined
  readonly failure: Codec | undefined
  readonly namespace: Namespace
  readonly metrics: Metrics
  readonly fiber: AnyFiber
  readonly restore: Restore
  readonly outer: Call | undefined

  /** True from the lease until its settlement begins. */
  isRunning = false
  /** The keys of a batch that its lease covers. */
  batchKeys: ReadonlyArray<string> | undefined = undefined
  replayed = false
  /** Why its handler was interrupted, unless that was its own caller's doing. */
  lost: ClaimLost | undefined = undefined
  /** The keys of guards inside its handler whose last call failed. */
  innerFailures: Set<string> | undefined = undefined
  downstreamKey: string | undefined = undefined
  span: Tracer.Span | undefined = undefined
  startedAt: number | undefined = undefined
  graceFrom: number | undefined = undefined
  stoppedAt: number | undefined = undefined

  /** A misuse throws. */
  constructor({ batch, fingerprint, key, namespace, onInFlight, policy }: CallInput, restore: Restore) {
    const fiber = Option.getOrThrow(Fiber.getCurrentFiber())
    const store = transactionStoreFor(policy.transaction, fiber.currentContext)
    this.storage = Context.unsafeGet(fiber.currentContext, Storage)
    this.store = store ?? this.storage
    this.settings = settingsOf(this.store)
    this.key = key
    this.isGroup = key === undefined && batch !== undefined
    this.success = codecOf("success", policy.success)
    this.failure = codecOf("failure", policy.failure)
    this.request = {
      key,
      fingerprint: key === undefined ? undefined : digestOf(fingerprint),
      limits: readLimits(policy, this.settings.defaults),
      batch,
      transaction: store && { claim: store.claim, isUndoable: this.failure !== undefined && !this.isGroup },
      caller: this
    }
    this.policy = policy
    this.onInFlight = onInFlight
    this.namespace = namespace
    this.metrics = namespace.metrics
    this.fiber = fiber
    this.restore = restore
    let outer = fiber.getFiberRef(currentCall)
    // A job that forks its own successor would otherwise keep every earlier run alive.
    while (outer?.isRunning === false) outer = outer.outer
    this.outer = outer
    if (key !== undefined && outer !== undefined) refuseReentry(key, outer)
  }

  get grace(): number {
    return this.request.limits.grace
  }

  startGrace(): number {
    return graceLeft(this, this.settings.waits, FiberId.none, microsOf(this.fiber))
  }
}

const refuseReentry = (key: string, innermost: Call): void => {
  for (let call: Call | undefined = innermost; call !== undefined; call = call.outer) {
    if (call.isRunning && (call.key === key || call.batchKeys?.includes(key) === true)) {
      throw new Error(
        `A handler entered a guard on the key it holds, ${JSON.stringify(key)}, and would wait for itself. Give the inner guard its own name`
      )
    }
  }
}
