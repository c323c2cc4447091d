import { Context, Effect, Layer } from "effect"
import { withIdempotency } from "effect-idempotency"
import { checkHandler } from "effect-idempotency/testing"

class Bank extends Context.Tag("Bank")<Bank, number>() {}
class Audit extends Context.Tag("Audit")<Audit, boolean>() {}

const messages = [{ id: "a" }]
const handler = ({ id }: { id: string }) => withIdempotency(Effect.asVoid(Bank), { name: "pay", key: id })

// The Layer can be written in place, and can serve the invariant as well.
await checkHandler({ messages, handler, layer: Layer.succeed(Bank, 1) })
await checkHandler({
  messages,
  handler: (message) => handler(message),
  layer: Layer.merge(Layer.succeed(Bank, 1), Layer.succeed(Audit, true)),
  invariant: (effects) => Effect.map(Audit, (isClean) => isClean && effects.length === 1)
})

// @ts-expect-error The handler needs a Bank.
await checkHandler({ messages, handler })
// @ts-expect-error This Layer has none.
await checkHandler({ messages, handler, layer: Layer.succeed(Audit, true) })
