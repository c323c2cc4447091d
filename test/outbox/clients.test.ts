import { PgClient } from "@effect/sql-pg"
import { expect, it } from "@effect/vitest"
import { Effect, Layer, String as Text } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import pg from "pg"
import { inject } from "vitest"
import { collectLogs, type Log, start, until } from "../support/scenario.js"
import { freshTable, makeBroker, send, startRelay } from "./harness.js"

const ownPool = Effect.acquireRelease(
  Effect.sync(() => new pg.Pool({ connectionString: inject("postgresUrl"), max: 1 })),
  (pool) => Effect.promise(() => pool.end())
)

it.scoped(
  "a relay starts, publishes and closes on a user's pool of one, under a TestClock that nobody advances",
  () => {
    const logs: Array<Log> = []
    return Effect.gen(function* () {
      const transforms = { transformQueryNames: Text.camelToSnake, transformResultNames: Text.snakeToCamel }
      const client = PgClient.layerFromPool({ acquire: ownPool, ...transforms })
      const { close, run } = yield* start(
        Layer.provideMerge(Outbox.layer({ source: "a", table: freshTable() }), client)
      )
      const broker = makeBroker()
      yield* run(send("a/1", "a/2"))
      const published = until(() => broker.confirmed.length === 2)
      yield* run(Effect.scoped(Effect.zipRight(startRelay(broker.layer), published)))
      expect(yield* run(Outbox.backlog)).toMatchObject({ size: 0 })
      yield* close
      expect([broker.confirmed, logs]).toEqual([["a/1", "a/2"], []])
    }).pipe(Effect.provide(collectLogs(logs)))
  }
)
