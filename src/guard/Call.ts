import * as Context from "effect/Context"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import { identity } from "effect/Function"
import { globalValue } from "effect/GlobalValue"
import * as Option from "effect/Option"
import type * as Tracer from "effect/Tracer"
import type { InvalidKey } from "../core/Errors.js"
import { inTransaction } from "../compat/sqlContext.js"
import type { AnySchema, TransactionChoice } from "./Options.js"
import { Storage } from "../Storage.js"
import type { Claimant, Hold } from "../engine/Leases.js"
import type { Holds } from "../engine/Engine.js"
import { defaultLimits, type LimitOptions, type Limits, readLimits } from "../core/limits.js"
import type { Metrics } from "./metrics.js"
import { PostgresStorage, type Transactions } from "../sql/Transactions.js"
import { type Codec, codecOf } from "./codec.js"
import { digestOf } from "../core/fingerprint.js"
import type { Namespace } from "./Namespace.js"

/** `Policy` without its type parameters. */
export interface AnyPolicy extends LimitOptions {
  readonly success?: AnySchema | undefined
  readonly failure?: AnySchema | undefined
  readonly transaction?: TransactionChoice | undefined
}

/** What a tier asks the guard for. */
export interface Request {
  readonly namespace: Namespace
  readonly policy: AnyPolicy
  /** The stored key; none for a keyless call. */
  readonly key: string | undefined
  /** The input itself; `undefined` and `null` mean none. */
  readonly fingerprint: unknown
}

export const inputFor = (
  namespace: Namespace,
  policy: AnyPolicy,
  key: string | undefined | InvalidKey,
  fingerprint: unknown
): Request | InvalidKey => (typeof key === "object" ? key : { namespace, policy, key, fingerprint })

/** The innermost guard around the running code. A handler's forks inherit it, and every copy of this package sees it. */
export const currentCall: FiberRef.FiberRef<Hold | undefined> = globalValue("effect-idempotency/currentCall", () =>
  FiberRef.unsafeMake<Hold | undefined>(undefined, { join: identity })
)

/** One guarded call: a request, checked and resolved against its caller's context. A misuse throws. */
export class Call implements Claimant {
  readonly key: string | undefined
  readonly fingerprint: string | undefined
  readonly limits: Limits
  readonly metrics: Metrics
  readonly outer: Hold | undefined
  readonly restore: Claimant["restore"]
  readonly success: Codec | undefined
  readonly failure: Codec | undefined
  readonly holds: Holds
  /** Set if the guard opens a transaction of its own. */
  readonly transactions: Transactions | undefined
  readonly caller: Fiber.RuntimeFiber<unknown, unknown>
  readonly namespace: Namespace
  request: Claimant["request"] = undefined
  /** Set once its handler starts. */
  hold: Hold | undefined = undefined
  span: Tracer.Span | undefined = undefined
  replayed = false

  constructor(request: Request, restore: Claimant["restore"]) {
    const caller = Option.getOrThrow(Fiber.getCurrentFiber())
    const { fingerprint, key, policy } = request
    const context = caller.currentContext
    this.transactions = transactionsFor(policy.transaction, context)
    this.holds = (this.transactions ?? Context.unsafeGet(context, Storage)).holds
    this.key = key
    this.fingerprint = key === undefined ? undefined : digestOf(fingerprint)
    this.limits = readLimits(policy, this.holds.defaults)
    this.metrics = request.namespace.metrics
    this.success = codecOf("success", policy.success)
    this.failure = codecOf("failure", policy.failure)
    this.caller = caller
    this.restore = restore
    this.namespace = request.namespace
    let outer = caller.getFiberRef(currentCall)
    // A job that forks its own successor would otherwise keep every earlier run alive.
    while (outer?.running === false) outer = outer.claimant.outer
    this.outer = outer
    for (let hold = this.outer; key !== undefined && hold !== undefined; hold = hold.claimant.outer) {
      if (hold.running && hold.covers(key)) {
        throw new Error(
          `A handler entered a guard on the key it holds, ${JSON.stringify(key)}, and would wait for itself. Give the inner guard its own name`
        )
      }
    }
  }
}

const transactionsFor = (
  choice: TransactionChoice | undefined,
  context: Context.Context<never>
): Transactions | undefined => {
  if (choice === "outside") return undefined
  if (choice === undefined) {
    if (!inTransaction(context)) return undefined
    throw new Error(
      'A guard inside an SQL transaction would keep its marker after a rollback, and lose the message. Choose: "transaction: PostgresStorage.transaction" in place of sql.withTransaction, for writes; or "transaction: \'outside\'", for a call to another system'
    )
  }
  checkChoice(choice)
  if (inTransaction(context)) {
    throw new Error(
      "PostgresStorage.transaction opens its own transaction and does not nest in another. Remove the outer one"
    )
  }
  return Context.unsafeGet(context, PostgresStorage)
}

const checkChoice = (choice: TransactionChoice | undefined): void => {
  if (choice === undefined || choice === "outside" || choice?._tag === "OwnTransaction") return
  throw new TypeError('transaction must be PostgresStorage.transaction or "outside"')
}

/** Throws now what the first call with these options would die of. */
export const checkPolicy = (policy: AnyPolicy): void => {
  readLimits(policy, defaultLimits)
  checkChoice(policy.transaction)
  codecOf("success", policy.success)
  codecOf("failure", policy.failure)
}
