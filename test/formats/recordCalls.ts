// The calls that wrote the version 1 samples. Their keys and fingerprints are part of the format.
import { BigDecimal, Chunk, DateTime, Duration, Effect, Either, HashMap, Option, Redacted, Schema } from "effect"
import { withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as QueueTier from "effect-idempotency/queue"

export const Receipt = Schema.Struct({
  note: Schema.String,
  at: Schema.Date,
  cents: Schema.BigInt,
  seal: Schema.Uint8ArrayFromBase64
})
export const receipt = {
  note: "Ω|\0\n😀",
  at: new Date(1_700_000_000_000),
  cents: 2n ** 70n,
  seal: Uint8Array.of(0, 255)
}

export class Declined extends Schema.TaggedError<Declined>()("Declined", { code: Schema.String }) {}

const input = {
  json: [null, true, 1.5, "é\n", { b: 1, a: 2 }],
  blurred: [
    2n,
    NaN,
    undefined,
    new Date(5),
    Uint8Array.of(1),
    new Map([["k", 1]]),
    new Set([2, 1]),
    /a/g,
    new URL("https://example.com")
  ],
  effect: [Redacted.make("s"), Option.some(1), Option.none(), Either.left(1), Duration.seconds(1), Chunk.make(1)],
  more: [HashMap.make(["k", 1]), BigDecimal.make(150n, 2), DateTime.unsafeMake(5), new TypeError("t")]
}

const forGood = "36500 days"

/** `run` stands in for each handler, and is given what that handler did. */
export const calls = (run: <A, E>(first: Effect.Effect<A, E>) => Effect.Effect<A, E>) => ({
  plain: withIdempotency(run(Effect.void), { name: null, key: "o-1" }),
  result: withIdempotency(run(Effect.succeed(receipt)), {
    name: "charge",
    key: "o:1{é}%",
    fingerprint: input,
    success: Receipt,
    retention: forGood
  }),
  finalError: withIdempotency(run(Effect.fail(new Declined({ code: "no|funds" }))), {
    name: "decline",
    key: "o-1",
    failure: Declined
  }),
  tooLarge: withIdempotency(run(Effect.succeed(receipt)), {
    name: "large",
    key: "o-1",
    success: Receipt,
    maxResultBytes: 1
  }),
  longKey: withIdempotency(run(Effect.void), { name: "long", key: ":".repeat(1024) }),
  queue: QueueTier.withIdempotency((_message: { id: string; source: string }) => run(Effect.void), {
    subscriber: "billing"
  })({
    id: "m-1",
    source: "shop"
  }),
  event: EventTier.withIdempotency((_message: { id: string }) => run(Effect.void), { name: "email" })({ id: "e-1" }),
  command: CommandTier.withIdempotency(
    (_message: { idempotencyKey: string; cents: number }) => run(Effect.succeed(receipt)),
    {
      name: "pay",
      principal: () => "u-1",
      success: Receipt
    }
  )({ idempotencyKey: "c-1", cents: 5 }),
  inFlight: withIdempotency(run(Effect.never), {
    name: "slow",
    key: "o-1",
    claimTtl: forGood,
    wait: "0 millis",
    grace: "0 millis"
  })
})
