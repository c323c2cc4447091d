import { SqlClient } from "@effect/sql"
import { describe, expect } from "@effect/vitest"
import { Effect, Fiber, Redacted } from "effect"
import { withIdempotency, withOutcome } from "effect-idempotency"
import { inject } from "vitest"
import { counter, gate, job, jobKey, numbered, range, together, untilClaimed } from "../support/handlers.js"
import { postgresWorker, session } from "../support/postgres.js"
import { entryOf, eventually, live, reaches } from "../support/scenario.js"
import { unique } from "../support/storages.js"
import { faultyProxy } from "../support/wire.js"

const keyed = (key: string) => withOutcome(Effect.void, { name: null, key })

describe.concurrent("the Postgres Layer", () => {
  live("claims, renews and confirms while the application's only connection is taken", function* () {
    const [a, busy, door] = [
      yield* postgresWorker({ table: unique() }, { maxConnections: 1 }),
      yield* gate,
      yield* gate
    ]
    yield* Effect.fork(a.run(Effect.flatMap(SqlClient.SqlClient, (sql) => sql.withTransaction(busy.pass))))
    yield* busy.reached
    const call = yield* Effect.fork(a.run(untilClaimed(withIdempotency(door.pass, { ...job, claimTtl: "200 millis" }))))
    yield* door.reached
    const renewedPast = new Date(Date.now() + 400)
    yield* eventually(a.run(entryOf(jobKey)), (entry) => entry !== undefined && entry.expiresAt! > renewedPast)
    yield* Effect.zipRight(door.open, Fiber.join(call))
    expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "processed" })
  })

  for (const lockedRows of [1, 1000]) {
    live(`rows locked by another session (${lockedRows}) neither fail nor stall the rest`, function* () {
      const table = unique()
      const [a, sql] = [
        yield* postgresWorker({ table, sweepInterval: "1 hour", timeout: "40 seconds" }),
        yield* session
      ]
      yield* a.run(
        together(lockedRows, (i) =>
          withIdempotency(Effect.void, { name: null, key: `locked${i}`, retention: "1 millis" })
        )
      )
      yield* sql(`BEGIN; SELECT pg_sleep(0.002); SELECT FROM ${table} FOR UPDATE`)
      const locked = (i: number) => withOutcome(Effect.void, { name: null, key: `locked${i}`, wait: "0 millis" })
      const calls = [keyed("first"), ...range(lockedRows).flatMap((i) => [locked(i), keyed(`free${i}`)]), keyed("last")]
      const results = yield* a.run(
        together(calls.length, (i) =>
          Effect.match(calls[i]!, { onSuccess: () => "ran", onFailure: ({ _tag }) => _tag })
        )
      )
      expect(results.filter((result) => result !== "ran")).toEqual(Array(lockedRows).fill("InFlight"))
      yield* sql("COMMIT")
      expect(yield* a.run(keyed("locked0"))).toMatchObject({ replayed: false })
    })
  }

  live("a confirm waits for its locked row, while other keys go on", function* () {
    const table = unique()
    const [a, sql, locked] = [yield* postgresWorker({ table }), yield* session, yield* Effect.makeLatch()]
    const call = yield* Effect.fork(
      a.run(withIdempotency(Effect.zipRight(sql(`BEGIN; SELECT FROM ${table} FOR UPDATE`), locked.open), job))
    )
    yield* Effect.zipRight(locked.await, a.run(together(100, (i) => keyed(`free${i}`))))
    expect(call.unsafePoll()).toBeNull()
    yield* Effect.zipRight(sql("COMMIT"), Fiber.join(call))
    expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "processed" })
  })

  live("a key that the table rejects, or a row of a newer format, fails alone", function* () {
    const table = unique()
    const [a, sql] = [yield* postgresWorker({ table }), yield* session]
    yield* sql(`ALTER TABLE ${table} ADD CHECK (key NOT LIKE '%:k7')`)
    yield* sql(
      `INSERT INTO ${table} (since, format, key, owner, outcome) VALUES (now(), 2, 'idempotency:effect:job:k9', 'x', '1')`
    )
    const results = yield* a.run(
      together(20, (i) => Effect.merge(withIdempotency(Effect.succeed(i), { ...numbered, key: `k${i}` })))
    )
    const expected = range(20)
      .with(7, { _tag: "StorageError" } as never)
      .with(9, { _tag: "ResultUnavailable", reason: "unreadable" } as never)
    expect(results).toMatchObject(expected)
  })

  for (const isolation of ["repeatable\\ read", "serializable"]) {
    live(`workers race for the same keys, in opposite orders, under default isolation ${isolation}`, function* (logs) {
      const [table, runs] = [unique(), Array<number>(150).fill(0)]
      const url = Redacted.make(
        `${inject("postgresUrl")}?options=${encodeURIComponent(`-c default_transaction_isolation=${isolation}`)}`
      )
      const workers = yield* together(3, () => postgresWorker({ table }, { url }))
      const shown = yield* workers[0]!.run(
        Effect.flatMap(SqlClient.SqlClient, (sql) => sql`SHOW transaction_isolation`.values)
      )
      expect(shown).toEqual([[isolation.replace("\\", "")]])
      const call = (i: number) =>
        withIdempotency(
          Effect.sync(() => void runs[i]!++),
          { ...job, key: `k${i}` }
        )
      yield* together(3, (w) => workers[w]!.run(together(150, (i) => call(w === 1 ? 149 - i : i))))
      expect([new Set(runs), logs]).toEqual([new Set([1]), []])
    })
  }

  for (const lost of ["claim", "confirm"]) {
    live(`the reply to a ${lost} is lost with its connection: one run`, function* () {
      const proxy = yield* faultyProxy(inject("postgresUrl"))
      const a = yield* postgresWorker(
        { table: unique(), sweepInterval: "1 hour" },
        { url: Redacted.make(proxy.url), idleTimeout: "1 hour" }
      )
      const handler = counter()
      const loseReplyTo = (step: string) => Effect.sync(() => step === lost && proxy.dropNextReply())
      const call = withIdempotency(Effect.zipLeft(handler.next, loseReplyTo("confirm")), numbered)
      expect(yield* a.run(Effect.zipRight(loseReplyTo("claim"), Effect.retry(call, { times: 1 })))).toBe(1)
      expect(yield* a.run(Effect.zipRight(reaches(jobKey, "processed"), call))).toBe(1)
    })
  }

  live("two sweepers delete expired rows and lapsed claims under traffic, and nothing live", function* (logs) {
    const table = unique()
    const [workers, sql, door] = [
      yield* together(2, () => postgresWorker({ table, sweepInterval: "20 millis" })),
      yield* session,
      yield* gate
    ]
    yield* Effect.zipRight(Effect.fork(workers[0]!.run(withIdempotency(door.pass, job))), door.reached)
    yield* workers[0]!.run(withIdempotency(Effect.void, { ...job, key: "kept", retention: "1 hour" }))
    yield* sql(`INSERT INTO ${table} (since, expires_at, lapses_at, key, owner, outcome)
      SELECT now(), CASE WHEN i > 9 THEN now() END, CASE WHEN i <= 9 THEN now() END, 'idempotency:effect:k' || i, 'x', CASE WHEN i > 9 THEN '' END
      FROM generate_series(1, 5000) i`)
    const traffic = together(200, (i) => keyed(`k${(i + 1) * 25}`))
    expect((yield* workers[1]!.run(traffic)).filter(({ replayed }) => replayed)).toEqual([])
    yield* eventually(sql(`SELECT count(*) FROM ${table}`), (rows) => Number(rows[0]![0]) <= 202)
    expect([yield* sql(`SELECT count(*) FROM ${table}`), logs]).toEqual([[["202"]], []])
  })
})
