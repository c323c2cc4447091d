// Plays one burst with default settings, in a process whose heap the test has capped, and prints what came of it.
import { PgClient } from "@effect/sql-pg"
import { Cause, Effect, Exit, Fiber, Layer, Redacted, Schema, Stream } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { randomBytes } from "node:crypto"

const [burst, url, name, size] = process.argv.slice(2) as [keyof typeof bursts, string, string, string]
const calls = Number(size)

const storage = () =>
  url.startsWith("redis")
    ? RedisStorage.layer({ url })
    : PostgresStorage.layer({ table: name }).pipe(Layer.provide(PgClient.layer({ url: Redacted.make(url) })))

let runs = 0
const failures: Record<string, number> = {}
const run = <A>(result: A) => Effect.sync(() => (runs++, result))
const text = (bytes: number) => randomBytes((bytes * 3) / 4).toString("base64")

const countFailure = (cause: Cause.Cause<unknown>) => {
  const tag = (Cause.squash(cause) as { _tag?: string })._tag ?? Cause.pretty(cause)
  return Exit.succeed((failures[tag] = (failures[tag] ?? 0) + 1))
}

// Forked by hand, because `concurrency: "unbounded"` keeps several times as much for each fiber as the guard does.
const atOnce = <R>(call: (key: string) => Effect.Effect<unknown, unknown, R>) =>
  Effect.forEach(
    Array.from({ length: calls }, (_, index) => String(index)),
    (key) => Effect.fork(Effect.catchAllCause(Effect.asVoid(call(key)), countFailure))
  ).pipe(Effect.flatMap(Effect.forEach(Fiber.await, { discard: true })))

const returning = (key: string, result: string, before: Effect.Effect<void> = Effect.void) =>
  withIdempotency(Effect.zipRight(before, run(result)), { name, key, success: Schema.String }).pipe(
    Effect.filterOrFail(
      (got) => got === result,
      () => ({ _tag: "WrongResult" })
    )
  )

const twice = <E, R>(job: Effect.Effect<void, E, R>) => Effect.repeatN(Effect.provide(job, storage()), 1)

const bursts = {
  /** The job runs, the Layer closes, and the job runs again. */
  largeResults: () => {
    const result = text(100_000)
    return twice(atOnce((key) => returning(key, result)))
  },

  /** Every handler ends at the same moment, and the Layer closes with all their confirms unsent. */
  closing: () =>
    Effect.gen(function* () {
      const [result, allStarted] = [text(100_000), yield* Effect.makeLatch()]
      let started = 0
      const meet = Effect.suspend(() => (++started === calls ? allStarted.open : allStarted.await))
      const job = yield* Effect.forkDaemon(atOnce((key) => returning(key, result, meet))).pipe(
        Effect.zipLeft(Effect.timeoutOption(allStarted.await, "1 minute")),
        Effect.provide(storage())
      )
      yield* Fiber.join(job)
      yield* Effect.provide(
        atOnce((key) => returning(key, result)),
        storage()
      )
    }),

  manyCalls: () => twice(atOnce((key) => withIdempotency(run(undefined), { name, key }))),

  manyTransactions: () =>
    twice(atOnce((key) => withIdempotency(run(undefined), { name, key, transaction: PostgresStorage.transaction }))),

  /** The event loop stalls for 6 seconds while claims, and later confirms, are on their way. */
  stall: () => {
    const stall = Effect.sync(() => void Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 6000))
    const handler = (key: string) => Effect.zipRight(key === "40" ? stall : Effect.void, run(undefined))
    const job = atOnce((key) => withIdempotency(handler(key), { name, key }))
    return twice(Effect.asVoid(Effect.all([job, Effect.when(stall, () => runs === 0)], { concurrency: 2 })))
  },

  /** Results of 1 MB under different keys are replayed at once, inspected at once, and listed. */
  largeReplays: () =>
    Effect.gen(function* () {
      const result = text(1_000_000)
      yield* Effect.repeatN(
        atOnce((key) => returning(key, result)),
        1
      )
      const prefix = `idempotency:effect:${name}:`
      yield* atOnce((key) => Effect.flatten(Storage.inspect(prefix + key)))
      const keys = yield* Stream.runFold(Storage.list({ prefix }), new Set<string>(), (all, { key }) => all.add(key))
      if (keys.size !== calls) failures["NotListed"] = calls - keys.size
    }).pipe(Effect.provide(storage())),

  /** Duplicates of one key with a result of 1 MB, all of which their caller keeps. */
  oneKey: () =>
    Effect.gen(function* () {
      const [result, kept] = [text(1_000_000), [] as Array<string>]
      yield* returning("one", result)
      yield* atOnce(() => Effect.map(returning("one", result), (got) => kept.push(got)))
    }).pipe(Effect.provide(storage()))
}

const started = performance.now()
await Effect.runPromise(bursts[burst]() as Effect.Effect<void>)
const seconds = Math.round((performance.now() - started) / 100) / 10
console.log(JSON.stringify({ runs, failures, seconds, residentMb: process.resourceUsage().maxRSS >> 10 }))
