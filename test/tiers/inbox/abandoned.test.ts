import { PgClient } from "@effect/sql-pg"
import { Effect, Exit, Fiber, Layer, Scope } from "effect"
import * as PostgresStorage from "effect-idempotency/postgres"
import pg from "pg"
import { describe, expect, it, vi } from "vitest"
import { entries as ways } from "./contract.js"
import { eventually, ids, patient, tags, type World } from "./harness.js"
import { scenario } from "./scenario.js"

/** A worker on a pool of one, whose queue and statements the test can see. */
const watchedWorker = ({ name, url }: World, options: PostgresStorage.Options = {}) =>
  Effect.gen(function* () {
    const pool = new pg.Pool({ connectionString: url, max: 1 })
    const acquire = Effect.acquireRelease(Effect.succeed(pool), () => Effect.promise(() => pool.end()))
    const storage = PostgresStorage.layer({ table: name, ...patient, ...options })
    const context = yield* Layer.build(Layer.provideMerge(storage, PgClient.layerFromPool({ acquire })))
    const taken = yield* Effect.promise(() => pool.connect())
    const statements = vi.spyOn(taken, "query")
    const scope = yield* Effect.acquireRelease(Scope.make(), (own) => Scope.close(own, Exit.void))
    yield* Scope.addFinalizer(
      scope,
      Effect.sync(() => taken.release())
    )
    return {
      pool,
      run: <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.provide(effect, context),
      free: Scope.close(scope, Exit.void),
      begins: () => statements.mock.calls.filter(([text]) => String(text).startsWith("BEGIN")).length
    }
  })

const deliver = ({ name, write }: World, list: Array<string>) =>
  Effect.forEach(list, (id) => Effect.exit(ways.inbox(id, write(id), { name })), { concurrency: "unbounded" })

describe("claims that give up on an exhausted pool", () => {
  it(
    "leave a bounded queue and no SQL behind when they time out",
    scenario(function* (world) {
      const { begins, free, pool, run } = yield* watchedWorker(world, { timeout: "1 second" })
      for (const round of ["a", "b"])
        expect(new Set(tags(yield* run(deliver(world, ids(500, round)))))).toEqual(new Set(["StorageError"]))
      expect(pool.waitingCount).toBeLessThan(100)
      yield* free
      yield* eventually(Effect.sync(() => pool.idleCount === 1))
      expect(begins()).toBe(0)
    })
  )

  it(
    "do so too when they are interrupted, and a burst of live ones is then served in full",
    scenario(function* (world) {
      const { begins, free, pool, run } = yield* watchedWorker(world)
      for (const id of ids(500, "gone")) {
        // Unlike `fork`, this runs at once, as far as the pool's queue.
        yield* Fiber.interrupt(
          Effect.runFork(run(ways.inbox(id, world.write(id), { name: world.name })) as Effect.Effect<void>)
        )
      }
      expect(pool.waitingCount).toBeGreaterThan(0)
      expect(pool.waitingCount).toBeLessThan(100)
      const live = ids(300)
      yield* Effect.zip(run(deliver(world, live)), free, { concurrent: true })
      expect([yield* world.entries, begins()]).toEqual([live, live.length])
    })
  )

  it(
    "do not make a later claim depend on a connection attempt that hangs, or fail with it",
    scenario(function* (world) {
      const { free, pool, run } = yield* watchedWorker(world)
      let fail: ((error: Error) => void) | undefined
      vi.spyOn(pool, "connect").mockImplementationOnce((callback) => void (fail = callback as typeof fail))
      const gone = yield* Effect.fork(run(deliver(world, ["gone"])))
      yield* eventually(Effect.sync(() => fail !== undefined))
      yield* Fiber.interrupt(gone)
      const live = yield* Effect.fork(run(deliver(world, ["live"])))
      yield* eventually(Effect.sync(() => pool.waitingCount === 1))
      fail!(new Error("connect ETIMEDOUT"))
      yield* Effect.yieldNow({ priority: 1 })
      yield* free
      expect(tags(yield* Fiber.join(live))).toEqual(["ok"])
    })
  )
})
