import type { PgClient } from "@effect/sql-pg"
import { Duration, Effect, type Layer, pipe, Schema, type Scope } from "effect"
import {
  claim,
  downstreamKey,
  type Idempotency,
  type ClaimLost,
  type KeyReused,
  type ResultUnavailable,
  type StorageError,
  withIdempotency,
  withOutcome
} from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import type { Redis } from "ioredis"
import { effect, typeOf } from "./exactly.js"
import { type Always, Bank, Caller, charge, Declined, notify, Receipt, type Store } from "./fixtures.js"

const job = { name: "job", key: "k" }

// The checks themselves can fail.
// @ts-expect-error too narrow
effect(notify).is<void, never, Bank>()
// @ts-expect-error too wide
effect(notify).is<void, "busy", Bank | Store>()
// @ts-expect-error any
typeOf(JSON.parse("1")).is<number>()

// Only the errors that the options make possible, in every call form.
effect(notify.pipe(withIdempotency({ name: "job", key: "k" }))).is<void, "busy" | Always, Bank | Store>()
effect(pipe(notify, withIdempotency({ name: null, key: undefined }))).is<void, "busy" | Always, Bank | Store>()
effect(withIdempotency(notify, { name: "job", key: null })).is<void, "busy" | Always, Bank | Store>()
effect(withIdempotency(Effect.fail("busy" as const), job)).is<void, "busy" | Always, Store>()

type Charged = "busy" | Declined | Always | ResultUnavailable
effect(charge.pipe(withIdempotency({ ...job, success: Receipt }))).is<Receipt, Charged, Bank | Store>()
effect(withIdempotency(charge, { ...job, success: Receipt, failure: Declined })).is<Receipt, Charged, Bank | Store>()
effect(notify.pipe(withIdempotency({ ...job, failure: Declined }))).is<void, Charged, Bank | Store>()
effect(notify.pipe(withIdempotency({ ...job, fingerprint: { total: 1 } }))).is<
  void,
  "busy" | Always | KeyReused,
  Bank | Store
>()
effect(withIdempotency(notify, { ...job, fingerprint: 1 as unknown })).is<
  void,
  "busy" | Always | KeyReused,
  Bank | Store
>()
effect(withIdempotency(notify, { ...job, fingerprint: undefined })).is<void, "busy" | Always, Bank | Store>()

// A replay can be anything that the Schema allows.
effect(Effect.succeed(1 as const).pipe(withIdempotency({ ...job, success: Schema.Number }))).is<
  number,
  Always | ResultUnavailable,
  Store
>()

declare const readKey: Effect.Effect<string | undefined, "noKey", Caller>
effect(notify.pipe(withIdempotency({ name: "job", key: readKey }))).is<
  void,
  "busy" | "noKey" | Always,
  Bank | Caller | Store
>()
effect(withIdempotency(notify, { name: "job", key: Caller })).is<void, "busy" | Always, Bank | Caller | Store>()

effect(charge.pipe(withOutcome({ ...job, success: Receipt }))).is<Idempotency.Outcome<Receipt>, Charged, Bank | Store>()
effect(withOutcome(notify, job)).is<Idempotency.Outcome<void>, "busy" | Always, Bank | Store>()
effect(downstreamKey).is<string, never, never>()
effect(claim({ ...job, success: Receipt, failure: Declined })).is<
  Idempotency.Claimed<Receipt, Declined> | Idempotency.Replayed<Receipt>,
  Exclude<Charged, "busy" | ClaimLost>,
  Store | Scope.Scope
>()

// In the middle of a pipe, under an annotation, and kept for reuse.
effect(
  charge.pipe(
    withIdempotency({ ...job, success: Receipt, wait: "1 second", retention: Duration.days(3) }),
    Effect.map((receipt) => receipt.paidAt),
    Effect.catchTag("InFlight", ({ retryAfter }) => Effect.succeed(retryAfter)),
    Effect.provide(MemoryStorage.layer())
  )
).is<Date | Duration.Duration, Exclude<Charged, { _tag: "InFlight" }>, Bank>()
export const annotated: Effect.Effect<void, "busy" | Always, Bank | Store> = notify.pipe(withIdempotency(job))
export const annotatedFirst: Effect.Effect<Receipt, Charged, Bank | Store> = withIdempotency(charge, {
  ...job,
  success: Receipt
})
const reusable = withIdempotency(job)
effect(reusable(notify)).is<void, "busy" | Always, Bank | Store>()

// The guard's own transaction demands the Postgres Layer.
const inTransaction = Effect.void.pipe(withIdempotency({ ...job, transaction: PostgresStorage.transaction }))
declare const postgres: Layer.Layer<PgClient.PgClient>
effect(inTransaction).is<void, Always, Store | PostgresStorage.PostgresStorage>()
effect(Effect.void.pipe(withIdempotency({ ...job, transaction: "outside" }))).is<void, Always, Store>()
effect(inTransaction.pipe(Effect.provide(PostgresStorage.layer()), Effect.provide(postgres))).is<
  void,
  Always | StorageError,
  never
>()
// @ts-expect-error the memory Layer has no transactions
void Effect.runPromise(Effect.provide(inTransaction, MemoryStorage.layer()))
// @ts-expect-error no Storage
void Effect.runPromise(withIdempotency(Effect.void, job))

// @ts-expect-error a result needs `success`
charge.pipe(withIdempotency(job))
// @ts-expect-error a result needs `success`
withIdempotency(charge, job)
// @ts-expect-error a result needs `success`
withOutcome(Effect.succeed(1), job)
// @ts-expect-error the result does not fit the Schema
charge.pipe(withIdempotency({ ...job, success: Schema.Number }))
// @ts-expect-error the result does not fit the Schema
withIdempotency(notify, { ...job, success: Receipt })
const Dates = Schema.Struct({ at: Schema.Array(Schema.DateFromSelf) })
// @ts-expect-error the encoding is not JSON
withIdempotency(Effect.succeed({ at: [new Date()] }), { ...job, success: Dates })
// @ts-expect-error the encoding is not JSON
withIdempotency({ ...job, failure: Schema.BigIntFromSelf })
declare const needsBank: Schema.Schema<string, string, Bank>
// @ts-expect-error the Schema needs a service
withIdempotency({ ...job, success: needsBank })
// @ts-expect-error no name
withIdempotency({ key: "k" })
// @ts-expect-error only null opts out
withIdempotency({ name: undefined, key: "k" })
// @ts-expect-error no key
withIdempotency(notify, { name: "job" })
// @ts-expect-error a key is text
withIdempotency({ name: "job", key: 7 })
// @ts-expect-error a key is text
withIdempotency({ name: "job", key: Bank })
// @ts-expect-error a bare number
withIdempotency({ ...job, claimTtl: 300 })
// @ts-expect-error a bare number
MemoryStorage.layer({ retention: 300 })
// @ts-expect-error not a unit
withIdempotency({ ...job, wait: "5 secs" })
// @ts-expect-error not an option
withIdempotency({ name: "job", key: "k", ttl: "5 minutes" })
// @ts-expect-error not a choice
withIdempotency({ ...job, transaction: true })
// @ts-expect-error confirm takes the result
Effect.map(claim({ ...job, success: Receipt }), (found) => found._tag === "Claimed" && found.confirm())
// @ts-expect-error no final error is declared
Effect.map(claim(job), (found) => found._tag === "Claimed" && found.confirmFailure(new Declined()))

declare const client: Redis
// @ts-expect-error a url or a client
RedisStorage.layer({})
// @ts-expect-error a url or a client
RedisStorage.layer({ url: "redis://localhost", client })
// @ts-expect-error a client has its own keyPrefix
RedisStorage.layer({ client, keyPrefix: "app:" })
