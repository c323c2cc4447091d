import * as Effect from "effect/Effect"
import * as ManagedRuntime from "effect/ManagedRuntime"
import * as Schema from "effect/Schema"
import type { Storage } from "effect-idempotency"
import { withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as QueueTier from "effect-idempotency/queue"
import type { Open } from "../../harness/contestant.js"
import { fibers } from "../../harness/fibers.js"
import { loops } from "../../harness/loops.js"
import type { Meter, Receipt } from "../../harness/workload.js"
import { Workload } from "../../harness/workload.js"
import { storageLayer } from "../layers.js"

type Call = (order: number) => Effect.Effect<Receipt, unknown, Storage.Storage>

interface Message {
  readonly id: string
  readonly order: number
}

interface Command {
  readonly idempotencyKey: string
  readonly user: string
  readonly order: number
}

const SmallReceipt = Schema.Struct({ order: Schema.Number, status: Schema.String })
const LongReceipt = Schema.Struct({
  ...SmallReceipt.fields,
  lines: Schema.Array(Schema.Struct({ sku: Schema.String, quantity: Schema.Number }))
})

const callOf = (workload: Workload): Call => {
  const { handlerMillis, resultBytes, fingerprintBytes, variant = "guard" } = workload.work
  const success = (resultBytes === undefined ? SmallReceipt : LongReceipt) as Schema.Schema<Receipt>
  const charge = (order: number): Effect.Effect<Receipt> =>
    handlerMillis === undefined
      ? Effect.sync(() => workload.charge(order))
      : Effect.promise(() => workload.handle(order))
  const handle = ({ order }: Message | Command): Effect.Effect<Receipt> => charge(order)
  const message = (order: number): Message => ({ id: workload.key(order), order })
  const command = (order: number): Command => ({ idempotencyKey: workload.key(order), user: "user-1", order })
  const principal = ({ user }: Command): string => user

  const guard: Call = (order) =>
    charge(order).pipe(withIdempotency({ name: "charge", key: workload.key(order), success }))
  const fingerprinted =
    (inputOf: (order: number) => unknown): Call =>
    (order) =>
      charge(order).pipe(
        withIdempotency({ name: "charge", key: workload.key(order), success, fingerprint: inputOf(order) })
      )

  switch (variant) {
    case "guard":
    case "runPromise":
      return fingerprintBytes === undefined ? guard : fingerprinted((order) => workload.input(order))
    case "guard-fingerprint":
      return fingerprinted(command)
    case "traced":
      return (order) => Effect.withSpan(guard(order), "pay")
    case "span-outside":
      return (order) => Effect.zipRight(Effect.withSpan(Effect.void, "pay"), guard(order))
    case "queue": {
      const guarded = QueueTier.withIdempotency((input: Message) => handle(input), { subscriber: "charge", success })
      return (order) => guarded(message(order))
    }
    case "event": {
      const guarded = EventTier.withIdempotency((input: Message) => handle(input), { name: "charge", success })
      return (order) => guarded(message(order))
    }
    case "command": {
      const options = { name: "charge", principal, success, fingerprint: null }
      const guarded = CommandTier.withIdempotency((input: Command) => handle(input), options)
      return (order) => guarded(command(order))
    }
    case "command-fingerprint": {
      const options = { name: "charge", principal, success }
      const guarded = CommandTier.withIdempotency((input: Command) => handle(input), options)
      return (order) => guarded(command(order))
    }
    default:
      throw new Error(`unknown variant "${variant}"`)
  }
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const call = callOf(workload)
  const layer = await storageLayer(setting)
  let runtime = ManagedRuntime.make(layer)
  await runtime.runtime()
  const drive =
    setting.variant === "runPromise"
      ? loops(setting.concurrency, (order) => runtime.runPromise(call(order)), workload)
      : (meter: Meter) => runtime.runPromise(fibers(meter, setting.concurrency, call, workload))
  return {
    run: async (phase, budget) => {
      if (phase === "first" && setting.store === "memory") {
        await runtime.dispose()
        runtime = ManagedRuntime.make(layer)
      }
      return workload.measure(phase, budget, drive)
    },
    close: () => runtime.dispose()
  }
}

export default open
