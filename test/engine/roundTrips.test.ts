import { describe, expect } from "@effect/vitest"
import { Effect, Layer, Redacted } from "effect"
import { withIdempotency } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { inject } from "vitest"
import { numbered, together } from "../support/handlers.js"
import { live, patient, start } from "../support/scenario.js"
import { pgClient, unique } from "../support/storages.js"
import { countingProxy } from "../support/wire.js"

const servers = [
  {
    name: "redis",
    url: inject("redisUrl"),
    // Requests can share a packet, so each command counts as a round trip of its own.
    request: /\*\d+\r\n\$\d+\r\n/g,
    layer: (url: string) => RedisStorage.layer({ url, keyPrefix: `${unique()}:`, ...patient })
  },
  {
    name: "postgres",
    url: inject("postgresUrl"),
    request: undefined,
    layer: (url: string) =>
      PostgresStorage.layer({ table: unique(), sweepInterval: "1 hour", ...patient }).pipe(
        Layer.provide(pgClient({ url: Redacted.make(url), idleTimeout: "1 hour" }))
      )
  }
]

describe.each(servers)("round trips on the wire to $name", ({ layer, request, url }) => {
  const call = (key: string) => withIdempotency(Effect.succeed(1), { ...numbered, key, fingerprint: { key } })
  const setUp = Effect.gen(function* () {
    const wire = yield* countingProxy(url, request)
    const worker = yield* start(layer(wire.url))
    // Opens the connections, and loads the script.
    yield* worker.run(together(200, (i) => call(`warm${i}`)))
    return <A, E, R>(calls: Effect.Effect<A, E, R>) => wire.count(worker.run(calls))
  })

  live("two for a first run, one for a duplicate, two for a failure, none without a key", function* () {
    const count = yield* setUp
    expect(yield* count(call("k"))).toBe(2)
    expect(yield* count(call("k"))).toBe(1)
    expect(yield* count(Effect.flip(withIdempotency(Effect.fail("busy"), { name: null, key: "fails" })))).toBe(2)
    expect(yield* count(withIdempotency(Effect.void, { name: null, key: null }))).toBe(0)
  })

  live("far fewer than one a call at 64 concurrent calls", function* () {
    const count = yield* setUp
    const keys = Array.from({ length: 1280 }, (_, i) => `k${i}`)
    const all = Effect.forEach(keys, call, { concurrency: 64 })
    const [firstRuns, duplicates] = [yield* count(all), yield* count(all)]
    expect(firstRuns / keys.length).toBeLessThan(0.4)
    expect(duplicates / keys.length).toBeLessThan(0.2)
  })
})
