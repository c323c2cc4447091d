import type { SqlClient, SqlError } from "@effect/sql"
import { Effect } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { type Name, Order, type Topic } from "./messages.js"

type Handler = (
  sql: SqlClient.SqlClient,
  order: Order
) => Effect.Effect<unknown, SqlError.SqlError | Outbox.EnqueueError, Outbox.Outbox>

/** The table of each service. It has no unique index, so only the inbox keeps an entry from being written twice. */
export const createJournal = "CREATE TABLE journal (order_id integer NOT NULL, entry text NOT NULL, cents integer)"

const record = (sql: SqlClient.SqlClient, order: Order, entry: string, cents: number | null = null) =>
  sql`INSERT INTO journal VALUES (${order.id}, ${entry}, ${cents})`

const send = (topic: Topic, order: Order) => Outbox.enqueue(Order, { topic, payload: order })

/** Each handler runs in the inbox's transaction: its entry, its next message and its marker commit together. */
export const services: { readonly [N in Name]: Record<Extract<Topic, `${N}.${string}`>, Handler> } = {
  orders: {
    "orders.checkedOut": (sql, order) => Effect.all([record(sql, order, "placed"), send("payments.placed", order)]),
    "orders.shipped": (sql, order) => record(sql, order, "completed"),
    "orders.refunded": (sql, order) => record(sql, order, "cancelled")
  },
  payments: {
    "payments.placed": (sql, order) =>
      Effect.all([record(sql, order, "charged", order.cents), send("shipping.paid", order)]),
    // The compensation.
    "payments.undeliverable": (sql, order) =>
      Effect.all([record(sql, order, "refunded", -order.cents), send("orders.refunded", order)])
  },
  shipping: {
    "shipping.paid": (sql, order) =>
      order.address === "Atlantis"
        ? Effect.all([record(sql, order, "undeliverable"), send("payments.undeliverable", order)])
        : Effect.all([record(sql, order, "shipped"), send("orders.shipped", order)])
  }
}

export const handlerOf = (name: Name, topic: string | undefined): Handler =>
  (services[name] as Record<string, Handler>)[topic ?? ""] ?? (() => Effect.dieMessage(`No handler for ${topic}`))
