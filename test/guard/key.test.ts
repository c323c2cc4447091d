import { expect, it } from "@effect/vitest"
import { Effect, FastCheck } from "effect"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as QueueTier from "effect-idempotency/queue"
import { forAll, textOf } from "../support/properties.js"

type Identity = readonly [tier: string, name: string | null, scope: string | null, key: string]

const nothing = () => Effect.void
const keyOf = ([tier, name, scope, key]: Identity) => {
  if (tier === "event") return EventTier.withIdempotency(nothing, { name }).keyOf({ id: key })!
  if (tier === "queue")
    return QueueTier.withIdempotency(nothing, { subscriber: name }).keyOf({ id: key, source: scope ?? undefined })!
  return CommandTier.withIdempotency(nothing, { name, principal: scope === null ? null : () => scope }).keyOf({
    idempotencyKey: key
  })!
}

it("no two identities made of look-alike parts share a key", () => {
  const parts = ["a", "b", "a:b", ":", "a:", ":b", "a%3Ab", "%", "%25", "{", "%7B", "queue", "null"]
  const optional = [null, ...parts]
  const identities = ["queue", "event", "command"].flatMap((tier) =>
    optional.flatMap((name) =>
      (tier === "event" ? [null] : optional).flatMap((scope) => parts.map((key): Identity => [tier, name, scope, key]))
    )
  )
  expect(new Set(identities.map(keyOf)).size).toBe(identities.length)
})

it("a key can be read back into its identity, and never picks a Redis Cluster slot", () => {
  const part = FastCheck.oneof(
    textOf([":", "%", "{", "}", "3A", "25", "#", "a", "😀"]),
    FastCheck.string({ unit: "binary" })
  ).filter((text) => text !== "" && !text.includes("\0"))
  const name = FastCheck.constantFrom(null, "a", "a:b", "%3A", "{é}")
  forAll(
    FastCheck.tuple(FastCheck.constantFrom("queue", "command"), name, FastCheck.option(part), part),
    (identity) => {
      const stored = keyOf(identity)
      const [, tier, ...rest] = stored.split(":").map(decodeURIComponent)
      const [first, second, third] = rest
      const pair = tier === "queue" ? [second, third] : [third, second]
      const read =
        rest.length === 1 ? [null, null, first] : rest.length === 2 ? [first, null, second] : [first || null, ...pair]
      expect([tier, ...read]).toEqual(identity)
      expect(stored).not.toContain("{")
    }
  )
})

it("keys that are shortened to fit an index stay apart, well formed and short", () => {
  const long = FastCheck.tuple(FastCheck.constantFrom(":", "😀", "€"), FastCheck.string({ maxLength: 3 })).map(
    ([filler, end]) => filler.repeat(Math.floor(1020 / Buffer.byteLength(filler))) + end
  )
  const seen = new Map<string, string>()
  forAll(FastCheck.tuple(long, long), ([source, id]) => {
    const [stored, identity] = [keyOf(["queue", "name", source, id]), JSON.stringify([source, id])]
    expect([Buffer.byteLength(stored) <= 2048, stored.isWellFormed(), seen.get(stored) ?? identity]).toEqual([
      true,
      true,
      identity
    ])
    seen.set(stored, identity)
  })
})
