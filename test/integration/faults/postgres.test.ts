import * as PostgresStorage from "effect-idempotency/postgres"
import pg from "pg"
import { afterAll, describe, expect, it } from "vitest"
import { startPgBouncer, startPostgres } from "../../../scripts/servers/index.js"
import { waitUntil } from "../../../scripts/servers/server.js"
import { endSpareWorkers } from "../../processes/crew.js"
import { only } from "../../processes/ledger.js"
import { keyOf } from "../../processes/messages.js"
import type { Store } from "../../processes/store.js"
import { own, query, report, type Run, shortClaim, startRun, three } from "./run.js"

afterAll(endSpareWorkers)

describe("Postgres", () => {
  it("is behind PgBouncer in transaction mode, which is killed and restarted", async () => {
    const bouncer = await own(startPgBouncer(await own(startPostgres()), { poolSize: 2 }))
    const run = await startRun(three({ kind: "postgres", url: bouncer.url }))
    await run.during("outage", async (from) => {
      await bouncer.kill()
      await run.letGo()
      await run.storageErrors(from)
      await bouncer.restart()
    })
    await run.finish()
  })

  it("has a pool of one, which a handler keeps for longer than its claim", async () => {
    const { url } = await own(startPostgres())
    const run = await startRun(three({ kind: "postgres", url, poolSize: 1 }), {
      sql: "holdsConnection",
      handlerMillis: 2,
      options: { claimTtl: shortClaim }
    })
    // Six renewals take two claim lifetimes. A machine that stalls for a whole one spoils a round, and gets another.
    let renewed = false
    for (let round = 0; round < 10 && !renewed; round++) {
      await run.during("harmless", async (from, parked) => {
        const owners = new Set(parked.map((line) => line.run))
        const answers = (type: "claimed" | "refused", since: number) =>
          only(run.ledger.read().slice(since), type).filter((line) => owners.has(line.run)).length
        await waitUntil("the parked claims are renewed or lost", () => {
          renewed = answers("claimed", from) >= 6 * owners.size
          return renewed || answers("refused", 0) > 0
        })
      })
    }
    expect(renewed).toBe(true)
    await run.finish()
  })

  it("has two sweepers on a million expired rows, under live traffic", async () => {
    const { url } = await own(startPostgres())
    // The traffic's keys are among the expired ones. Triggers hold the sweepers back, and note what they delete.
    await query(
      url,
      `${PostgresStorage.migrationSql()}
      INSERT INTO idempotency_keys (key, owner, outcome, since, expires_at)
        SELECT '${keyOf("m-")}' || i, 'old', '"old"', now() - interval '1 day', now() - i % 1000 * interval '1 second'
        FROM generate_series(0, 999999) i;
      INSERT INTO idempotency_keys (key, owner, outcome, since, expires_at)
        SELECT 'live-' || i, 'old', '', now(), CASE i % 2 WHEN 0 THEN now() + interval '1 day' END
        FROM generate_series(1, 10000) i;
      CREATE TABLE deletions (sweeper text, deleted int, live int);
      CREATE FUNCTION hold_back() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock_shared(0, 0); RETURN NULL;
      END $$;
      CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO deletions SELECT current_setting('application_name'), count(*),
          count(*) FILTER (WHERE coalesce(lapses_at, expires_at, 'infinity') > clock_timestamp()) FROM gone;
        RETURN NULL;
      END $$;
      CREATE TRIGGER hold_back BEFORE DELETE ON idempotency_keys EXECUTE FUNCTION hold_back();
      CREATE TRIGGER note AFTER DELETE ON idempotency_keys REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note();
      ANALYZE idempotency_keys`
    )
    const gate = new pg.Client(url)
    await gate.connect()
    await own(Promise.resolve({ stop: () => gate.end() }))
    const count = async (from: string) => Number((await gate.query(`SELECT count(*) FROM ${from}`)).rows[0].count)
    await gate.query("SELECT pg_advisory_lock(0, 0)")

    const store: Store = { kind: "postgres", url, sweepInterval: "100 millis" }
    // With no failures and no timeouts there are no releases, so only the sweepers delete.
    const run = await startRun([store, store], {
      failureRate: 0,
      options: { timeout: "5 minutes", claimTtl: "5 minutes", retention: "1 day" }
    })
    const sweep = { seconds: 0, confirmsMeanwhile: 0 }
    await run.during("harmless", async () => {
      await waitUntil(
        "both sweepers wait",
        async () => (await count("pg_locks WHERE objsubid = 2 AND NOT granted")) === 2
      )
      const [from, start] = [run.mark(), performance.now()]
      await gate.query("SELECT pg_advisory_unlock(0, 0)")
      const expired = "(SELECT FROM idempotency_keys WHERE expires_at <= now() ORDER BY expires_at DESC LIMIT 1) AS one"
      // The test's own timeout is the only limit: a million rows can take a slow disk minutes.
      while ((await count(expired)) > 0) await run.flow()
      sweep.seconds = Math.round((performance.now() - start) / 1000)
      sweep.confirmsMeanwhile = only(run.ledger.read().slice(from), "confirmed").length
    })
    const { rows: sweepers } = await gate.query(
      "SELECT sum(deleted)::int AS deleted, sum(live)::int AS live FROM deletions WHERE deleted > 0 GROUP BY sweeper"
    )
    const { lines, repeats } = await run.finish({ sweep, sweepers })

    expect(sweepers).toMatchObject([{ live: 0 }, { live: 0 }])
    expect(await count("idempotency_keys WHERE key LIKE 'live-%'")).toBe(10_000)
    expect(await count("idempotency_keys")).toBe(10_000 + only(lines, "effect").length)
    expect(repeats).toEqual({})
    expect([...only(lines, "log"), ...only(lines, "storageFailed")]).toEqual([])
    expect(await count("pg_stat_database WHERE deadlocks > 0")).toBe(0)
  })
})

describe("the guard's own transaction", () => {
  const startPostgresWithEffects = async () => {
    const server = await own(startPostgres())
    await query(server.url, "CREATE TABLE effects (id text, run text)")
    return server
  }

  const killWorker = async (run: Run) => {
    await run.flow()
    await run.park()
    await run.workers[0]!.kill()
    await run.letGo()
  }

  /** No repeat is allowed here: each message has one row, written by the run that all its acks name. */
  const expectOneRowEach = async (run: Run, url: string) => {
    const { figures, ids, lines } = await run.drain()
    const rows = await query(url, "SELECT id, run FROM effects")
    const rolledBack = only(lines, "effect").length - rows.length
    report({ ...figures, rows: rows.length, rolledBack })
    expect(rows.map(({ id }) => id).sort()).toEqual(ids.sort())
    const committed = new Map(rows.map((row) => [row.id, row.run]))
    expect(only(lines, "ack").filter((ack) => committed.get(ack.id) !== ack.run)).toEqual([])
    expect(rolledBack).toBeGreaterThan(0)
  }

  it("commits once though a worker is killed and Postgres crashes", async () => {
    const server = await startPostgresWithEffects()
    const run = await startRun(three({ kind: "postgres", url: server.url }), {
      sql: "ownTransaction",
      handlerMillis: 5
    })
    await killWorker(run)
    await run.during("outage", async (from) => {
      await server.kill()
      await run.letGo()
      await run.storageErrors(from)
      await server.restart()
    })
    await expectOneRowEach(run, server.url)
  })

  it("commits once through PgBouncer and a pool of one, though a worker is killed", async () => {
    const server = await startPostgresWithEffects()
    const bouncer = await own(startPgBouncer(server, { poolSize: 4 }))
    const run = await startRun(three({ kind: "postgres", url: bouncer.url, poolSize: 1 }), {
      sql: "ownTransaction",
      handlerMillis: 0,
      // Every delivery queues for the one connection.
      options: { timeout: "1 minute" }
    })
    await killWorker(run)
    await expectOneRowEach(run, server.url)
  })
})
