import { expect, it } from "@effect/vitest"
import { Effect, Fiber, Layer, Redacted, Schema } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as Inbox from "effect-idempotency/inbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { inject } from "vitest"
import { counter, gate, job, jobKey, range, together } from "../support/handlers.js"
import { postgresWorker, session } from "../support/postgres.js"
import { eventually, live, patient, start } from "../support/scenario.js"
import { pgClient, unique } from "../support/storages.js"
import { faultyProxy } from "../support/wire.js"

/** A database of its own, and a way to change what its new connections get. */
const database = Effect.gen(function* () {
  const [name, admin] = [unique(), yield* session]
  yield* admin(`CREATE DATABASE ${name}`)
  const url = Object.assign(new URL(inject("postgresUrl")), { pathname: name }).href
  return { url, set: (setting: string) => admin(`ALTER DATABASE ${name} SET ${setting}`) }
})

const ways = { "the guard": undefined, "its own transaction": PostgresStorage.transaction }

for (const [way, transaction] of Object.entries(ways)) {
  live(`${way} heals after a failover has briefly led to a read-only server`, function* () {
    const { set, url } = yield* database
    const proxy = yield* faultyProxy(url)
    const a = yield* postgresWorker({}, { url: Redacted.make(proxy.url), idleTimeout: "1 hour" })
    let keys = 0
    const call = Effect.suspend(() => a.run(withIdempotency(Effect.void, { ...job, key: `k${keys++}`, transaction })))
    yield* Effect.zipRight(call, set("default_transaction_read_only = on"))
    proxy.cut()
    yield* Effect.repeat(Effect.flip(Effect.retry(call, { times: 3 })), {
      until: (error) => error.message.includes("read-only")
    })
    yield* set("default_transaction_read_only = off")
    yield* Effect.retry(call, { times: 5 })
  })

  for (const isolation of ["serializable", "repeatable read"]) {
    live(`${way} meets nothing in flight on new keys, with three workers at ${isolation}`, function* (logs) {
      const { set, url } = yield* database
      yield* set(`default_transaction_isolation = '${isolation}'`)
      const options = { wait: "0 millis", retention: "1 hour", sweepInterval: "20 millis" } as const
      const workers = yield* Effect.forEach(range(3), () => postgresWorker(options, { url: Redacted.make(url) }))
      const text = (key: string) => `'${key}' \\ "{,}" $1`
      const deliver = (key: string, handler: Effect.Effect<string>) =>
        withIdempotency(handler, { ...job, key: text(key), success: Schema.String, transaction })
      const all = (handler: (key: string) => Effect.Effect<string>) =>
        together(3, (n) =>
          workers[n]!.run(
            Effect.forEach(range(300), (i) => deliver(`${i}-${n}`, handler(`${i}-${n}`)), { concurrency: 16 })
          )
        )
      const results = yield* all((key) => Effect.succeed(text(key)))
      expect([yield* all(() => Effect.dieMessage("It ran again")), logs]).toEqual([results, []])
    })
  }
}

live("a transaction waits behind slow handlers for as long as the server answers", function* () {
  const proxy = yield* faultyProxy(inject("postgresUrl"))
  const client = pgClient({ url: Redacted.make(proxy.url), maxConnections: 1 })
  const a = yield* start(Layer.provide(PostgresStorage.layer({ table: unique(), timeout: "2 seconds" }), client))
  const deliver = (id: string, handler: Effect.Effect<void>) =>
    a.run(Inbox.withIdempotency(() => handler, { name: "slow" })({ id }))
  const [door, handler] = [yield* gate, counter()]
  yield* Effect.all([deliver("a", Effect.sleep("5 seconds")), deliver("b", handler.run)], { concurrency: 2 })
  expect(handler.runs).toBe(1)

  const busy = yield* Effect.fork(deliver("c", door.pass))
  yield* door.reached
  proxy.blackHole()
  expect(yield* Effect.flip(deliver("d", handler.run))).toMatchObject({ _tag: "StorageError", handlerRan: false })
  proxy.restore()
  yield* Effect.zipRight(door.open, Fiber.await(busy))
})

live("a batch skips duplicates with large results, and replays their large final errors", function* () {
  const a = yield* postgresWorker({ table: unique() })
  const large = (id: string) => id.padEnd(300_000, "!|")
  const options = { name: "large", failure: Schema.String, ...patient }
  const end = ({ id }: { id: string }) => (id.startsWith("bad") ? Effect.fail(large(id)) : Effect.succeed(large(id)))
  const messages = range(80).map((i) => ({ id: `${i % 2 === 0 ? "good" : "bad"}${i}` }))
  const one = Inbox.withIdempotency(end, { ...options, success: Schema.String })
  yield* a.run(Effect.forEach(messages, (message) => Effect.exit(one(message))))
  const exits = yield* a.run(Inbox.batch(() => Effect.dieMessage("It ran again"), options)(messages))
  const answers = yield* Effect.forEach(exits, Effect.merge)
  expect(answers.map((answer, i) => answer === (i % 2 === 0 ? undefined : large(`bad${i}`)))).not.toContain(false)
})

it.scoped("idle connections go back to their pool, under a TestClock that nobody advances", () =>
  Effect.gen(function* () {
    const [applicationName, admin] = [unique(), yield* session]
    const a = yield* postgresWorker({ table: unique() }, { applicationName, idleTimeout: "50 millis" })
    const connections = admin(`SELECT FROM pg_stat_activity WHERE application_name = '${applicationName}'`)
    yield* a.run(withIdempotency(Effect.void, job))
    // Only a connection that is back in its pool is closed when idle, or replaced when lost.
    yield* eventually(connections, (rows) => rows.length === 0)
    expect(yield* a.run(Storage.forget(jobKey))).toBe(true)
  })
)
