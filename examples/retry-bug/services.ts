import { Context, type Effect } from "effect"

export interface Order {
  readonly id: string
  readonly cents: number
}

/** A payment provider. Like most, it drops a charge whose idempotency key it has seen. */
export class Payments extends Context.Tag("Payments")<
  Payments,
  { readonly charge: (order: Order, idempotencyKey: string) => Effect.Effect<void> }
>() {}

export class Mailer extends Context.Tag("Mailer")<
  Mailer,
  { readonly sendReceipt: (order: Order) => Effect.Effect<void> }
>() {}
