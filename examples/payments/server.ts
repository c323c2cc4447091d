import { HttpApiBuilder, HttpApiError } from "@effect/platform"
import { Effect, Layer, Redacted } from "effect"
import * as HttpTier from "effect-idempotency/http"
import { randomUUID } from "node:crypto"
import { Account, api, Authentication, CardDeclined, type Order, type Payment } from "./api.js"

const accounts = new Map([
  ["alice-token", "alice"],
  ["bob-token", "bob"]
])

const AuthenticationLive = Layer.succeed(Authentication, {
  bearer: (token) =>
    Effect.orElseFail(Effect.fromNullable(accounts.get(Redacted.value(token))), () => new HttpApiError.Unauthorized())
})

const PaymentsLive = HttpApiBuilder.group(api, "payments", (handlers) => {
  const ledger: Array<{ readonly account: string; readonly payment: Payment }> = []

  // Stands in for a card processor. Give a real one `downstreamKey` as its own idempotency key.
  const charge = ({ card, cents }: Order) =>
    Effect.gen(function* () {
      const account = yield* Account
      yield* Effect.log(`Charging ${account} ${cents} cents`)
      if (card === "declined") return yield* new CardDeclined({ reason: "insufficient funds" })
      if (card === "slow") yield* Effect.sleep("3 seconds")
      const payment = { id: randomUUID(), cents, paidAt: new Date() }
      ledger.push({ account, payment })
      return payment
    })

  const paymentsOf = (owner: string) => ledger.filter(({ account }) => account === owner).map(({ payment }) => payment)

  return handlers
    .handle("pay", ({ payload }) => charge(payload))
    .handle("list", () => Effect.map(Account, paymentsOf))
    .pipe(HttpTier.guardHandlers(api, { name: "payments", principal: Account }))
})

/** Needs an `HttpServer` and a `Storage`. */
export const ServerLive = HttpApiBuilder.serve().pipe(
  Layer.provide(HttpApiBuilder.middlewareOpenApi()),
  Layer.provide(HttpApiBuilder.api(api)),
  Layer.provide(PaymentsLive),
  Layer.provide(AuthenticationLive)
)
