import type { SqlClient } from "@effect/sql"
import type { PgClient } from "@effect/sql-pg"
import { type Array, Effect, type Exit, type Layer, pipe, Schema, type Scope } from "effect"
import {
  claim,
  type ClaimLost,
  type Envelope,
  type InFlight,
  type InvalidKey,
  type KeyReused,
  type ResultUnavailable,
  type Storage,
  type StorageError,
  withIdempotency
} from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as Inbox from "effect-idempotency/inbox"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as QueueTier from "effect-idempotency/queue"
import * as RedisStorage from "effect-idempotency/redis"
import { expectTypeOf } from "vitest"

type Always = InFlight | StorageError | ClaimLost | InvalidKey
type Postgres = Storage.Storage | PostgresStorage.PostgresStorage
type Order = Envelope.Envelope<{ readonly cents: number }>

class Declined extends Schema.TaggedError<Declined>()("Declined", {}) {}

declare const order: Order
declare const book: (order: Order) => Effect.Effect<void, "busy", SqlClient.SqlClient>
declare const bookAll: (orders: Array.NonEmptyReadonlyArray<Order>) => Effect.Effect<void, "busy", SqlClient.SqlClient>
declare const count: (order: Order) => Effect.Effect<number, Declined>
declare const needs: <A, E, R>(effect: Effect.Effect<A, E, R>) => R
declare const database: Layer.Layer<PgClient.PgClient>

const { transaction } = PostgresStorage
const nothing = (_message: { readonly id: string; readonly idempotencyKey: string }) => Effect.void
const message = { id: "m", idempotencyKey: "k" }

// The guard's own transaction needs the Postgres Layer, on the guard and on every tier.
const own = withIdempotency(Effect.void, { name: "n", key: "k", transaction })
expectTypeOf(own).toEqualTypeOf<Effect.Effect<void, Always, Postgres>>()
expectTypeOf(needs(claim({ name: "n", key: "k", transaction }))).toEqualTypeOf<Postgres | Scope.Scope>()
expectTypeOf(
  needs(QueueTier.withIdempotency(nothing, { subscriber: "s", transaction })(message))
).toEqualTypeOf<Postgres>()
expectTypeOf(needs(QueueTier.batch(nothing, { subscriber: "s", transaction })([message]))).toEqualTypeOf<Postgres>()
expectTypeOf(needs(EventTier.withIdempotency(nothing, { name: "n", transaction })(message))).toEqualTypeOf<Postgres>()
expectTypeOf(needs(EventTier.dispatch({ nothing }, { transaction })(message))).toEqualTypeOf<Postgres>()
expectTypeOf(
  needs(CommandTier.withIdempotency(nothing, { name: "n", principal: null, transaction })(message))
).toEqualTypeOf<Postgres>()

void Effect.runPromise(own.pipe(Effect.provide(PostgresStorage.layer()), Effect.provide(database)))
// @ts-expect-error memory has no transactions
void Effect.runPromise(Effect.provide(own, MemoryStorage.layer()))
// @ts-expect-error nor has Redis
void Effect.runPromise(Effect.provide(own, RedisStorage.layer({ url: "redis://localhost" })))

// "outside" works on any Layer, and there is no third choice.
expectTypeOf(
  needs(withIdempotency(Effect.void, { name: "n", key: "k", transaction: "outside" }))
).toEqualTypeOf<Storage.Storage>()
// @ts-expect-error
withIdempotency(Effect.void, { name: "n", key: "k", transaction: true })

// The inbox, in both forms.
type Booked = Effect.Effect<void, "busy" | Always, SqlClient.SqlClient | Postgres>
const inbox = Inbox.withIdempotency(book, { name: "orders" })
expectTypeOf(inbox(order)).toEqualTypeOf<Booked>()
expectTypeOf(pipe(book, Inbox.withIdempotency({ name: "orders" }))(order)).toEqualTypeOf<Booked>()
expectTypeOf(inbox.keyOf({ id: "m", source: "eu" })).toEqualTypeOf<string | undefined>()

const counted = Inbox.withIdempotency(count, {
  name: "orders",
  success: Schema.Number,
  failure: Declined,
  fingerprint: ({ payload }) => payload.cents
})
expectTypeOf(counted(order)).toEqualTypeOf<
  Effect.Effect<number, Declined | Always | ResultUnavailable | KeyReused, Postgres>
>()

// @ts-expect-error name is required
Inbox.withIdempotency(book, {})
// @ts-expect-error a result needs a Schema
Inbox.withIdempotency(count, { name: "orders" })
// @ts-expect-error the inbox is always in its own transaction
Inbox.withIdempotency(book, { name: "orders", transaction: "outside" })
// @ts-expect-error it never acks work that is not done
Inbox.withIdempotency(book, { name: "orders", unsafeDropInFlight: true })

declare const byNumber: (row: { readonly number: number }) => Effect.Effect<void>
// @ts-expect-error a message without an id needs a key
Inbox.withIdempotency(byNumber, { name: "rows" })
Inbox.withIdempotency(byNumber, { name: "rows", key: (row) => String(row.number) })

// A batch never fails as a whole: each message has an Exit.
const batch = Inbox.batch(bookAll, { name: "orders" })
expectTypeOf(batch(new Set([order]))).toEqualTypeOf<
  Effect.Effect<Exit.Exit<void, "busy" | Always>[], never, SqlClient.SqlClient | Postgres>
>()
expectTypeOf(batch.keyOf(order)).toEqualTypeOf<string | undefined>()

const strict = Inbox.batch(bookAll, { name: "orders", failure: Declined, fingerprint: ({ payload }) => payload })
expectTypeOf<Effect.Effect.Success<ReturnType<typeof strict>>[number]>().toEqualTypeOf<
  Exit.Exit<void, "busy" | Declined | Always | ResultUnavailable | KeyReused>
>()

// @ts-expect-error one result cannot be shared out among messages
Inbox.batch((_message: ReadonlyArray<Order>) => Effect.succeed(1), { name: "orders", success: Schema.Number })
// @ts-expect-error the handler takes a list
Inbox.batch(book, { name: "orders" })
// @ts-expect-error a message without an id needs a key
Inbox.batch((_message: ReadonlyArray<{ readonly number: number }>) => Effect.void, { name: "rows" })
