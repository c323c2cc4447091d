import * as Context from "effect/Context"
import { globalValue } from "effect/GlobalValue"
import { inTransaction } from "../compat/sqlContext.js"
import { defaultLimits, type LimitOptions, type Limits, readLimits } from "../core/limits.js"
import type { Service } from "../Storage.js"
import { codecOf } from "./codec.js"
import type { EndedGrace } from "./grace.js"
import type { AnySchema, TransactionChoice } from "./Options.js"

/** `Policy` without its type parameters. */
export interface AnyPolicy extends LimitOptions {
  readonly success?: AnySchema | undefined
  readonly failure?: AnySchema | undefined
  readonly transaction?: TransactionChoice | undefined
  /** For a consumer, which interrupts its calls only once their `grace` is over. */
  readonly callerGivesGrace?: boolean | undefined
}

/** Throws now what the first call with these options would die of. */
export const checkPolicy = (policy: AnyPolicy): void => {
  readLimits(policy, defaultLimits)
  checkChoice(policy.transaction)
  codecOf("success", policy.success)
  codecOf("failure", policy.failure)
}

const checkChoice = (choice: TransactionChoice | undefined): void => {
  if (choice === undefined || choice === "outside" || choice?._tag === "OwnTransaction") return
  throw new TypeError('transaction must be PostgresStorage.transaction or "outside"')
}

/** The store that opens the call's transaction, if it has one. Throws where a transaction in context is a danger. */
export const transactionStoreFor = (
  choice: TransactionChoice | undefined,
  context: Context.Context<never>
): Service | undefined => {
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
  return Context.unsafeGet(context, choice.store as Context.Tag<unknown, Service>)
}

/** What the calls on one Storage share. */
export interface Settings {
  readonly defaults: Limits
  readonly endedGraces: Array<EndedGrace>
}

// Filed by the options, which a decorated service shares with the one inside it.
const known = globalValue("effect-idempotency/settings", () => new WeakMap<Service["options"], Settings>())

export const settingsOf = ({ options }: Service): Settings => {
  let settings = known.get(options)
  if (settings === undefined) {
    known.set(options, (settings = { defaults: readLimits(options, defaultLimits), endedGraces: [] }))
  }
  return settings
}

/** A call's limits: its own options over its Storage's. */
export const limitsOf = (storage: Service, options: LimitOptions): Limits =>
  readLimits(options, settingsOf(storage).defaults)
