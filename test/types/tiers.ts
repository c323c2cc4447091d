import { Effect, type Exit, pipe } from "effect"
import type { Envelope, InFlight, KeyReused, PostgresStorage, ResultUnavailable } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import { transaction } from "effect-idempotency/postgres"
import * as QueueTier from "effect-idempotency/queue"
import { effect, typeOf } from "./exactly.js"
import { type Always, type Bank, Caller, charge, Declined, notify, Receipt, type Store } from "./fixtures.js"

interface Order {
  readonly id: string
  readonly total: number
}
interface Row {
  readonly id: number
  readonly ref: string
}
interface Pay {
  readonly idempotencyKey: string
  readonly user: string
}

declare const order: Order
declare const row: Row
declare const command: Pay
declare const envelope: Envelope.Envelope<number>
const onOrder = (_message: Order) => notify
const bill = (_message: Order) => charge
const onRow = (_message: Row) => notify
const pay = (_message: Pay) => charge

type Plain = "busy" | Always
type Charged = Plain | Declined | ResultUnavailable
type Needs = Bank | Store

// Queue
effect(pipe(onOrder, QueueTier.withIdempotency({ subscriber: "s" }))(order)).is<void, Plain, Needs>()
effect(QueueTier.withIdempotency(onOrder, { subscriber: null })(order)).is<void, Plain, Needs>()
effect(pipe(bill, QueueTier.withIdempotency({ subscriber: "s", success: Receipt }))(order)).is<
  Receipt,
  Charged,
  Needs
>()
effect(QueueTier.withIdempotency(bill, { subscriber: "s", success: Receipt, failure: Declined })(order)).is<
  Receipt,
  Charged,
  Needs
>()
effect(pipe(onRow, QueueTier.withIdempotency({ subscriber: "s", key: (m) => m.ref, source: (m) => m.ref }))(row)).is<
  void,
  Plain,
  Needs
>()
effect(QueueTier.withIdempotency(onRow, { subscriber: "s", key: (m) => m.ref, fingerprint: (m) => m.id })(row)).is<
  void,
  Plain | KeyReused,
  Needs
>()
effect(pipe(onOrder, QueueTier.withIdempotency({ subscriber: "s", fingerprint: (m) => m.total }))(order)).is<
  void,
  Plain | KeyReused,
  Needs
>()
effect(pipe(onOrder, QueueTier.withIdempotency({ subscriber: "s", transaction }))(order)).is<
  void,
  Plain,
  Needs | PostgresStorage
>()
effect(QueueTier.withIdempotency((_message: typeof envelope) => notify, { subscriber: "s" })(envelope)).is<
  void,
  Plain,
  Needs
>()
effect(QueueTier.withIdempotency(onOrder, { subscriber: "s", unsafeDropInFlight: true })(order)).is<
  void,
  Exclude<Plain, InFlight>,
  Needs
>()
effect(QueueTier.batch(bill, { subscriber: "s", success: Receipt })([order])).is<
  Array<Exit.Exit<Receipt, Charged>>,
  never,
  Needs
>()
typeOf(pipe(onOrder, QueueTier.withIdempotency({ subscriber: "s" })).keyOf({ id: "m" })).is<string | undefined>()

// Only the tier's own InFlight is dropped, not that of a guard inside the handler.
declare const nested: (order: Order) => Effect.Effect<void, InFlight>
effect(QueueTier.withIdempotency(nested, { subscriber: "s", unsafeDropInFlight: true })(order)).is<
  void,
  Always,
  Store
>()

// @ts-expect-error the message keeps its type
pipe(onOrder, QueueTier.withIdempotency({ subscriber: "s" }))({ id: "m" })
// @ts-expect-error no subscriber
QueueTier.withIdempotency(onOrder, {})
// @ts-expect-error no subscriber
pipe(onOrder, QueueTier.withIdempotency({ name: "s" }))
// @ts-expect-error its id is not text, so it needs `key`
QueueTier.withIdempotency(onRow, { subscriber: "s" })
// @ts-expect-error its id is not text, so it needs `key`
pipe(onRow, QueueTier.withIdempotency({ subscriber: "s" }))
// @ts-expect-error it has no id, so it needs `key`
pipe(pay, QueueTier.withIdempotency({ subscriber: "s", success: Receipt }))
// @ts-expect-error one member of the union has no id
QueueTier.batch((_message: Order | Pay) => notify, { subscriber: "s" })
// @ts-expect-error undefined does not stand for `key`
QueueTier.withIdempotency(onRow, { subscriber: "s", key: undefined })
// @ts-expect-error a key is text
QueueTier.withIdempotency(onRow, { subscriber: "s", key: (m) => m.id })
// @ts-expect-error with its own key, keyOf needs the message
QueueTier.withIdempotency(onRow, { subscriber: "s", key: (m) => m.ref }).keyOf({ id: "m" })
// @ts-expect-error a result needs `success`
QueueTier.withIdempotency(bill, { subscriber: "s" })
// @ts-expect-error a result needs `success`
pipe(bill, QueueTier.withIdempotency({ subscriber: "s" }))
// @ts-expect-error a result needs `success`
QueueTier.batch(bill, { subscriber: "s" })
// @ts-expect-error a dropped duplicate has no result
QueueTier.withIdempotency(bill, { subscriber: "s", success: Receipt, unsafeDropInFlight: true })

// A `source` that is not text would make every message an InvalidKey.
const onCard = (_message: { readonly id: string; readonly source: { readonly brand: string } }) => notify
QueueTier.withIdempotency(onCard, { subscriber: "s", source: null })
pipe(onCard, QueueTier.withIdempotency({ subscriber: "s", source: (m) => m.source.brand }))
EventTier.withIdempotency(onCard, { name: "n" })
// @ts-expect-error it needs `source`
QueueTier.withIdempotency(onCard, { subscriber: "s" })
// @ts-expect-error it needs `source`
pipe(onCard, QueueTier.withIdempotency({ subscriber: "s" }))

// Event
effect(pipe(onOrder, EventTier.withIdempotency({ name: "n" }))(order)).is<void, Plain, Needs>()
effect(EventTier.withIdempotency(bill, { name: null, success: Receipt })(order)).is<Receipt, Charged, Needs>()
effect(pipe(onRow, EventTier.withIdempotency({ name: "n", key: (e) => e.ref, unsafeDropInFlight: true }))(row)).is<
  void,
  Exclude<Plain, InFlight>,
  Needs
>()
const audit = (_message: { readonly id: string }) => Effect.zipRight(Caller, Effect.fail("full" as const))
const onPlaced = EventTier.dispatch({ email: onOrder, audit })
effect(onPlaced(order)).is<void, Plain | "full", Needs | Caller>()
effect(EventTier.dispatch({ onRow }, { key: (e) => e.ref, fingerprint: (e) => e.id })(row)).is<
  void,
  Plain | KeyReused,
  Needs
>()

// @ts-expect-error no name
EventTier.withIdempotency(onOrder, {})
// @ts-expect-error it needs `key`
pipe(onRow, EventTier.withIdempotency({ name: "n" }))
// @ts-expect-error the event must suit every handler
onPlaced({ id: "e" })
// @ts-expect-error no such handler
onPlaced.keyOf(order, "ledger")
// @ts-expect-error it needs `key`
EventTier.dispatch({ onRow })
// @ts-expect-error undefined does not stand for `key`
EventTier.dispatch({ onRow }, { key: undefined })
// @ts-expect-error a result would be lost
EventTier.dispatch({ bill })

// Command
effect(pipe(pay, CommandTier.withIdempotency({ name: "n", principal: (c) => c.user, success: Receipt }))(command)).is<
  Receipt,
  Charged | KeyReused,
  Needs
>()
effect(
  CommandTier.withIdempotency(pay, { name: null, principal: null, success: Receipt, fingerprint: null })(command)
).is<Receipt, Charged, Needs>()
effect(
  pipe(
    pay,
    CommandTier.withIdempotency({ name: "n", principal: Caller, success: Receipt, fingerprint: (c) => c.user })
  )(command)
).is<Receipt, Charged | KeyReused, Needs | Caller>()
declare const authenticate: (token: string) => Effect.Effect<string, "anonymous", Caller>
effect(
  CommandTier.withIdempotency(onRow, { name: "n", key: (c) => c.ref, principal: (c) => authenticate(c.ref) })(row)
).is<void, Plain | KeyReused | "anonymous", Needs | Caller>()
declare const ambient: CommandTier.AmbientKey<"noKey", Caller>
effect(pipe(onRow, CommandTier.withIdempotency({ name: "n", key: ambient, principal: null }))(row)).is<
  void,
  Plain | KeyReused | "noKey",
  Needs | Caller
>()

// @ts-expect-error no principal
CommandTier.withIdempotency(pay, { name: "n", success: Receipt })
// @ts-expect-error no name
pipe(pay, CommandTier.withIdempotency({ principal: null, success: Receipt }))
// @ts-expect-error a principal cannot be missing
CommandTier.withIdempotency(pay, { name: "n", success: Receipt, principal: (): string | undefined => undefined })
// @ts-expect-error it has no idempotencyKey, so it needs `key`
CommandTier.withIdempotency(onOrder, { name: "n", principal: null })
// @ts-expect-error it has no idempotencyKey, so it needs `key`
pipe(onOrder, CommandTier.withIdempotency({ name: "n", principal: null }))
// @ts-expect-error undefined does not stand for `key`
CommandTier.withIdempotency(onOrder, { name: "n", principal: null, key: undefined })
// @ts-expect-error a result needs `success`
CommandTier.withIdempotency(pay, { name: "n", principal: null })
// @ts-expect-error a command's duplicate is always answered
CommandTier.withIdempotency(onRow, { name: "n", principal: null, key: (c) => c.ref, unsafeDropInFlight: true })
// @ts-expect-error a result needs `success`
pipe(pay, CommandTier.withIdempotency({ name: "n", principal: null }))
