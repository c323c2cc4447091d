import { Context, type Effect, Schema } from "effect"
import type { ClaimLost, InFlight, InvalidKey, Storage, StorageError } from "effect-idempotency"

export const Receipt = Schema.Struct({ id: Schema.String, paidAt: Schema.Date })
export type Receipt = typeof Receipt.Type

export class Declined extends Schema.TaggedError<Declined>()("Declined", {}) {}
export class Bank extends Context.Tag("Bank")<Bank, { readonly url: string }>() {}
export class Caller extends Context.Tag("Caller")<Caller, string>() {}

/** The errors that every guard adds. */
export type Always = InFlight | StorageError | ClaimLost | InvalidKey
export type Store = Storage.Storage

export declare const notify: Effect.Effect<void, "busy", Bank>
export declare const charge: Effect.Effect<Receipt, "busy" | Declined, Bank>
