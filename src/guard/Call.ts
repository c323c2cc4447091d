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
import type { Caller, ClaimRequest, Metrics, Restore, TransactionRequest, Wanted } from "../core/Lease.js"
import type { Limits } from "../core/limits.js"
import { type Service, Storage } from "../Storage.js"
import { type Codec, codecOf } from "./codec.js"
import { type Graced, graceLeft } from "./grace.js"
import type { Namespace } from "./Namespace.js"
import type { AnyEffect } from "./Options.js"
import { type AnyPolicy, limitsOf, settingsOf, transactionStoreFor } from "./policy.js"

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

/**
 * One guarded call: its input, checked and resolved against its caller's context, and how far it has come. It is also
 * its own request to Storage.
 */
export class Call implements ClaimRequest, Caller, Graced {
  readonly key: string | undefined
  readonly fingerprint: string | undefined
  readonly limits: Limits
  readonly batch: ReadonlyArray<Wanted> | undefined
  readonly transaction: TransactionRequest | undefined
  readonly caller: Caller = this
  readonly fiber: AnyFiber = Option.getOrThrow(Fiber.getCurrentFiber())
  readonly storage: Service = Context.unsafeGet(this.fiber.currentContext, Storage)
  /** The Storage that keeps its record: `storage`, or the one that opens its transaction. */
  readonly store: Service
  readonly success: Codec | undefined
  readonly failure: Codec | undefined
  readonly metrics: Metrics
  readonly outer: Call | undefined

  /** True from the lease until its settlement begins. */
  isRunning = false
  /** The keys of a batch that its lease covers. */
  batchKeys: ReadonlyArray<string> | undefined
  replayed = false
  /** Why its handler was interrupted, unless that was its own caller's doing. */
  loss: ClaimLost | undefined
  /** The keys of guards inside its handler whose last call failed. */
  innerFailures: Set<string> | undefined
  downstreamKey: string | undefined
  span: Tracer.Span | undefined
  startedAt: number | undefined
  graceFrom: number | undefined
  stoppedAt: number | undefined

  /** A misuse throws. */
  constructor(
    readonly input: CallInput,
    readonly restore: Restore
  ) {
    const { key, policy } = input
    const store = transactionStoreFor(policy.transaction, this.fiber.currentContext)
    this.store = store ?? this.storage
    this.key = key
    this.fingerprint = key === undefined ? undefined : digestOf(input.fingerprint)
    this.limits = limitsOf(this.store, policy)
    this.batch = input.batch
    this.success = codecOf("success", policy.success)
    this.failure = codecOf("failure", policy.failure)
    this.transaction = store && { claim: store.claim, isUndoable: this.failure !== undefined && !this.isGroup }
    this.metrics = input.namespace.metrics
    let outer = this.fiber.getFiberRef(currentCall)
    // A job that forks its own successor would otherwise keep every earlier run alive.
    while (outer?.isRunning === false) outer = outer.outer
    this.outer = outer
    if (key !== undefined && outer !== undefined) refuseReentry(key, outer)
  }

  /** Whether it stands for some messages of a batch, and has no key of its own. */
  get isGroup(): boolean {
    return this.key === undefined && this.batch !== undefined
  }

  startGrace(): number {
    return graceLeft(this, settingsOf(this.store).endedGraces, FiberId.none, microsOf(this.fiber))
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
