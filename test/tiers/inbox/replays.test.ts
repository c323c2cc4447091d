import { Effect, Fiber, Schema } from "effect"
import { withIdempotency } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import { describe, expect, it } from "vitest"
import { Declined, ids, makeGate, type World } from "./harness.js"
import { scenario } from "./scenario.js"

/** Writes its key, then does `rest`. */
const deliver = ({ name, write }: World, key: string, rest: Effect.Effect<unknown, unknown> = Effect.void, more = {}) =>
  Effect.zipRight(write(key), Effect.as(rest, `result of ${key}`)).pipe(
    withIdempotency({
      name,
      key,
      success: Schema.String,
      failure: Declined,
      transaction: PostgresStorage.transaction,
      ...more
    })
  )

const runOfDuplicates = (world: World) => Effect.repeatN(deliver(world, "again"), 10)

describe("in a run of duplicates", () => {
  it(
    "results, final errors and reused keys are answered while handlers hold the whole pool",
    scenario(
      function* (world) {
        const keys = ids(100)
        const declined = new Declined({ reason: "no" })
        for (const key of keys) yield* deliver(world, key, Effect.void, { fingerprint: 1 })
        yield* Effect.flip(deliver(world, "declined", Effect.fail(declined)))
        yield* runOfDuplicates(world)
        const gate = makeGate()
        const busy = yield* Effect.fork(deliver(world, "busy", gate.pass))
        yield* gate.reached

        const results = yield* Effect.forEach(keys, (key) => deliver(world, key), { concurrency: "unbounded" })
        expect(results).toEqual(keys.map((key) => `result of ${key}`))
        expect(yield* Effect.flip(deliver(world, "declined"))).toEqual(declined)
        expect(yield* Effect.flip(deliver(world, keys[0], Effect.void, { fingerprint: 2 }))).toMatchObject({
          _tag: "KeyReused"
        })
        yield* gate.open
        yield* Fiber.join(busy)
        expect(yield* world.entries).toEqual(["again", "busy", ...keys])
      },
      { client: { maxConnections: 1 } }
    )
  )

  it(
    "a new key runs once, however many copies come together, and an expired key runs again",
    scenario(function* (world) {
      yield* deliver(world, "expired")
      yield* world.observe(`UPDATE ${world.name} SET expires_at = now()`)
      yield* runOfDuplicates(world)
      const copies = ["new", "expired"].flatMap((key) => Array(20).fill(deliver(world, key)))
      yield* Effect.all(copies, { concurrency: "unbounded" })
      expect(yield* world.entries).toEqual(["again", "expired", "expired", "new"])
    })
  )

  it(
    "a key in flight elsewhere is waited for, and runs when that transaction rolls back",
    scenario(function* (world) {
      const other = yield* world.worker()
      const gate = makeGate()
      const first = yield* Effect.fork(other(deliver(world, "k", Effect.zipRight(gate.pass, Effect.fail("down")))))
      yield* gate.reached
      yield* runOfDuplicates(world)
      const second = yield* Effect.fork(deliver(world, "k"))
      yield* world.waiting(1)
      yield* gate.open
      expect(yield* Effect.flip(Fiber.join(first))).toBe("down")
      expect(yield* Fiber.join(second)).toBe("result of k")
      expect(yield* world.entries).toEqual(["again", "k"])
    })
  )

  it(
    "a read that fails leaves the answer to the transaction",
    scenario(function* (world) {
      yield* runOfDuplicates(world)
      yield* world.observe(`DROP FUNCTION ${world.name}_apply`)
      yield* runOfDuplicates(world)
      expect(yield* deliver(world, "new")).toBe("result of new")
      expect(yield* world.entries).toEqual(["again", "new"])
      expect(yield* world.counted("storage_errors")).toBe(1)
    })
  )

  it(
    "a read that hangs is given up well within the timeout, and not tried again at once",
    scenario(
      function* (world) {
        yield* runOfDuplicates(world)
        yield* world.observe(`DROP FUNCTION ${world.name}_apply;
          CREATE FUNCTION ${world.name}_apply("char"[], text[], text[], text[], text[], float8[]) RETURNS text[]
          LANGUAGE sql AS 'SELECT NULL::text[] FROM pg_sleep(60)'`)
        yield* Effect.timeout(runOfDuplicates(world), "19 seconds")
        expect(yield* world.counted("storage_errors")).toBe(1)
        const hung = yield* world.observe(
          "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE application_name = $1 AND wait_event = 'PgSleep'",
          world.name
        )
        expect(hung).toHaveLength(1)
      },
      { timeout: "20 seconds" }
    )
  )
})
