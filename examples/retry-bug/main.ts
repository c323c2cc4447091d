// npx tsx examples/retry-bug/main.ts
import { Layer } from "effect"
import { CheckFailed, checkHandler, recordEffect } from "effect-idempotency/testing"
import { buggy, fixed } from "./handlers.js"
import { Mailer, Payments } from "./services.js"

const fakes = Layer.mergeAll(
  Layer.succeed(Payments, { charge: (order, key) => recordEffect(`charge ${order.id}`, { key }) }),
  Layer.succeed(Mailer, { sendReceipt: (order) => recordEffect(`receipt ${order.id}`) })
)

const messages = [
  { id: "o-1", cents: 1200 },
  { id: "o-2", cents: 500 }
]

for (const [name, handler] of Object.entries({ buggy, fixed })) {
  try {
    await checkHandler({ messages, handler, layer: fakes, seed: 1 })
    console.log(`The ${name} handler passes.`)
  } catch (error) {
    if (!(error instanceof CheckFailed)) throw error
    console.log(`The ${name} handler fails: ${error.message}\n`)
  }
}
