import { PgClient } from "@effect/sql-pg"
import { describe, expect, it } from "@effect/vitest"
import { Chunk, Data, Effect, Either, HashMap, Layer, Option, Redacted, Schema } from "effect"
import * as root from "effect-idempotency"
import * as command from "effect-idempotency/command"
import * as inbox from "effect-idempotency/inbox"
import * as postgres from "effect-idempotency/postgres"
import * as queue from "effect-idempotency/queue"
import * as redis from "effect-idempotency/redis"
import { startPostgres, startRedis } from "../../../scripts/servers/index.js"
import { Declined, receipt, Receipt } from "../../formats/recordCalls.js"
import { counter, gate } from "../../support/handlers.js"
import { fromRelease } from "../../support/release.js"
import { owned } from "../../support/wire.js"

const today = { root, command, inbox, postgres, queue, redis }
type Version = typeof today
const released = { root: await fromRelease("0.1.0") } as Version
for (const name of ["command", "inbox", "postgres", "queue", "redis"]) {
  released[name] = await fromRelease("0.1.0", `/${name}`)
}

class Pay extends Schema.Class<Pay>("Pay")({ idempotencyKey: Schema.String, cents: Schema.Number }) {
  get euros() {
    return this.cents / 100
  }
}

const input = [
  { at: new Date(5), bytes: Uint8Array.of(1), map: new Map([["k", 1n]]), url: new URL("https://example.com") },
  [Data.struct({ a: 1 }), Data.tuple(1, 2), Chunk.of(1), HashMap.make([1, 2]), Option.some(Either.left(1))],
  [new Declined({ code: "no" }), new TypeError("t"), new URLSearchParams("a=1"), Float64Array.of(0.5)]
]

/** One call of each kind, and what each came to. */
const deliverAll = (version: Version, run: Effect.Effect<void>, hasInbox: boolean) => {
  const { withIdempotency } = version.root
  const paid = () => Effect.as(run, receipt)
  const declined = Effect.zipRight(run, new Declined({ code: "no|funds" }))
  const message = { id: "m-1", source: "shop" }
  const options = { name: "pay", success: Receipt }
  return Effect.all([
    withIdempotency(paid(), { ...options, key: "o:1{é}%", fingerprint: input, retention: "1 day" }),
    Effect.flip(withIdempotency(declined, { name: "decline", key: "o-1", failure: Declined })),
    version.queue.withIdempotency(paid, { subscriber: "billing", success: Receipt })(message),
    version.command.withIdempotency(paid, { ...options, principal: () => "u" })(
      new Pay({ idempotencyKey: "c", cents: 5 })
    ),
    ...(hasInbox ? [version.inbox.withIdempotency(paid, options)(message)] : [])
  ])
}

const stores = [
  { name: "Redis", start: startRedis, layer: (version: Version, url: string) => version.redis.layer({ url }) },
  {
    name: "Postgres",
    start: startPostgres,
    layer: (version: Version, url: string) =>
      Layer.provide(version.postgres.layer(), PgClient.layer({ url: Redacted.make(url) }))
  }
]

describe.each(stores)("on $name", ({ layer, name, start }) => {
  for (const [title, writer, reader] of [
    ["today's code replays what release 0.1.0 wrote", released, today],
    ["release 0.1.0 replays what today's code wrote, as in a rolling upgrade", today, released]
  ] as const) {
    it.live(title, () =>
      Effect.gen(function* () {
        const [{ url }, handler, door] = [yield* owned(() => start()), counter(), yield* gate]
        const [writing, reading] = [yield* Layer.build(layer(writer, url)), yield* Layer.build(layer(reader, url))]
        const first = yield* Effect.provide(deliverAll(writer, handler.run, name === "Postgres"), writing)
        const again = yield* Effect.provide(deliverAll(reader, handler.run, name === "Postgres"), reading)
        expect([again, handler.runs]).toEqual([first, first.length])

        const slow = { name: "slow", key: "k", wait: "0 millis", grace: "0 millis" } as const
        yield* Effect.forkScoped(Effect.provide(writer.root.withIdempotency(door.pass, slow), writing))
        yield* door.reached
        const duplicate = Effect.flip(reader.root.withIdempotency(handler.run, slow))
        expect(yield* Effect.provide(duplicate, reading)).toMatchObject({ _tag: "InFlight" })

        const keyIn = ({ root: { downstreamKey, withIdempotency } }: Version) =>
          Effect.flip(withIdempotency(Effect.flip(downstreamKey), { name: "charge", key: "k" }))
        expect(yield* Effect.provide(keyIn(reader), reading)).toBe(yield* Effect.provide(keyIn(writer), writing))
      }).pipe(Effect.scoped)
    )
  }
})
