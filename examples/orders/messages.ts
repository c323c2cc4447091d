import { Schema } from "effect"

/** Every message carries this. Its topic says what has happened to the order. */
export const Order = Schema.Struct({ id: Schema.Int, cents: Schema.Int, address: Schema.String })
export type Order = typeof Order.Type

/** `<service that takes it>.<what happened>`. */
export type Topic =
  | "orders.checkedOut"
  | "payments.placed"
  | "shipping.paid"
  | "orders.shipped"
  | "payments.undeliverable"
  | "orders.refunded"

export const names = ["orders", "payments", "shipping"] as const
export type Name = (typeof names)[number]

export const stream = "SHOP"

/** Where the servers are. Each service has a database of its own, and sees no other. */
export interface Servers {
  readonly nats: string
  readonly postgres: string
}

export const databaseOf = (servers: Servers, name: Name): string => new URL(`/${name}`, servers.postgres).href
