import { Duration, Effect, Fiber, Schema } from "effect"
import { Idempotency, type Storage, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as QueueTier from "effect-idempotency/queue"
import type { Scenario, Tier } from "./scenario.js"

/** Every outcome names its run, so that the checker can tell whose result a caller got. */
export const Receipt = Schema.Struct({ run: Schema.Number, padding: Schema.String })
export const Declined = Schema.TaggedStruct("Declined", { run: Schema.Number })
export const maxResultBytes = 100

export type Work = Effect.Effect<typeof Receipt.Type, unknown>

export interface Call {
  readonly tier: Tier
  readonly message: Scenario["messages"][number]
  readonly claimTtl: Duration.Duration
}

/** The thing under test: the real guard, or a broken one. */
export type Guard = (work: Work, call: Call) => Effect.Effect<typeof Receipt.Type, unknown, Storage.Storage>

export const optionsOf = ({ claimTtl, message }: Call) => ({
  name: "pay",
  key: message.id,
  fingerprint: message.amount,
  success: Receipt,
  failure: Declined,
  claimTtl
})

export const realGuard: Guard = (work, call) => {
  const { message, tier } = call
  const options = optionsOf(call)
  const forTier = { ...options, key: () => message.id, fingerprint: () => message.amount }
  const handler: (_: typeof message) => Work = () => work
  switch (tier) {
    case "withIdempotency":
      return withIdempotency(work, options)
    case "withOutcome":
      return Effect.map(Idempotency.withOutcome(work, options), ({ value }) => value)
    case "queue":
      return QueueTier.withIdempotency(handler, { ...forTier, subscriber: "pay" })(message)
    case "event":
      return EventTier.withIdempotency(handler, forTier)(message)
    case "command":
      return CommandTier.withIdempotency(handler, { ...forTier, principal: null })(message)
    case "claim":
      return Effect.scoped(Effect.flatMap(Idempotency.claim(options), (claim) => underClaim(work, claim)))
  }
}

const underClaim = (
  work: Work,
  claim: Idempotency.Claimed<typeof Receipt.Type, typeof Declined.Type> | Idempotency.Replayed<typeof Receipt.Type>
) => {
  if (claim._tag === "Replayed") return Effect.succeed(claim.value)
  const settled = Effect.uninterruptibleMask((restore) =>
    restore(work).pipe(
      Effect.tapError((error) => (Schema.is(Declined)(error) ? claim.confirmFailure(error) : Effect.void)),
      Effect.tap(claim.confirm)
    )
  )
  // An interrupted race does not wait for its sides. The Scope waits for this fiber before it releases.
  return Effect.flatMap(Effect.forkScoped(settled), (fiber) => Effect.raceFirst(Fiber.join(fiber), claim.lost))
}
