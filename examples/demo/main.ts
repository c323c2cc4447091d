// Charges orders through a careless transport, with and without the guard, and counts the charges.
import * as NodeRuntime from "@effect/platform-node/NodeRuntime"
import { Console, Effect, Schedule, Schema } from "effect"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as QueueTier from "effect-idempotency/queue"
import { randomUUID } from "node:crypto"
import { setTimeout } from "node:timers/promises"
import { chooseStorage } from "./storage.js"

interface Order {
  readonly id: string
  readonly number: number
  readonly customer: string
}

type Charge = (order: Order) => Effect.Effect<string, "unavailable">

const copies = 3
const orders = Array.from({ length: 20 }, (_, number): Order => ({
  id: randomUUID(),
  number,
  customer: `c-${number % 7}`
}))

/** A payment provider. At first it is unavailable for every fourth order, and too slow for every fifth. */
const makeProvider = () => {
  const charged: Array<Order> = []
  const tried = new Set<Order>()
  const charge: Charge = (order) =>
    Effect.suspend(() => {
      const isFirstTry = !tried.has(order)
      tried.add(order)
      if (isFirstTry && order.number % 4 === 0) return Effect.fail("unavailable" as const)
      // As with a real provider, giving up on the answer does not undo the charge.
      const receipt = `receipt-${charged.push(order)}`
      return Effect.promise(() => setTimeout(isFirstTry && order.number % 5 === 0 ? 400 : 5, receipt))
    })
  return { charge, charged }
}

/** Delivers every order several times at once, and again after a failure or a timeout. Prints what was charged. */
const deliver = <E, R>(label: string, guard: (charge: Charge) => (order: Order) => Effect.Effect<unknown, E, R>) =>
  Effect.gen(function* () {
    const { charge, charged } = makeProvider()
    const handle = guard(charge)
    let deliveries = 0
    const attempt = (order: Order) =>
      Effect.zipRight(
        Effect.sync(() => deliveries++),
        handle(order)
      )
    // Only the first attempt is impatient, so that the demo also ends on a distant server.
    const deliverOne = (order: Order) =>
      attempt(order).pipe(
        Effect.timeout("150 millis"),
        Effect.orElse(() => Effect.retry(attempt(order), { schedule: Schedule.exponential("10 millis"), times: 5 }))
      )
    yield* Effect.forEach(
      orders.flatMap((order) => Array<Order>(copies).fill(order)),
      deliverOne,
      { concurrency: "unbounded" }
    )
    const paid = new Set(charged).size
    yield* printRow(label, deliveries, paid, charged.length, charged.length - paid)
  })

const printRow = (label: string, ...cells: ReadonlyArray<string | number>) =>
  Console.log(label.padEnd(14) + cells.map((cell) => String(cell).padStart(15)).join(""))

const storage = chooseStorage(process.env)

const demo = Effect.gen(function* () {
  yield* Console.log(`Storage: ${storage.name}`)
  yield* Console.log(
    `${orders.length} orders, each sent ${copies} times at once, and again after a failure or a timeout.\n`
  )
  yield* printRow("", "deliveries", "orders paid", "charges", "extra charges")
  yield* deliver("no guard", (charge) => charge)
  yield* deliver("queue tier", (charge) =>
    QueueTier.withIdempotency(charge, { subscriber: "demo", success: Schema.String })
  )
  yield* deliver("event tier", (charge) => EventTier.withIdempotency(charge, { name: "demo", success: Schema.String }))
  yield* deliver("command tier", (charge) =>
    CommandTier.withIdempotency(charge, {
      name: "demo",
      key: (order) => order.id,
      principal: (order) => order.customer,
      success: Schema.String
    })
  )
})

NodeRuntime.runMain(Effect.provide(demo, storage.layer))
