import { PgClient } from "@effect/sql-pg"
import { Deferred, Effect, Layer } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { spawn } from "node:child_process"
import { mkdtempSync, openSync, readFileSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import pg from "pg"
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest"
import { type Server, startPgBouncer, startPostgres, startProxy } from "../../../scripts/servers/index.js"
import {
  arrivals,
  backlogIs,
  client,
  eventually,
  found,
  freshTable,
  makeBroker,
  names,
  query
} from "../../outbox/harness.js"
import { quick, send, startRelay, startRemoteRelay, until, withOutbox } from "../../outbox/harness.js"

let postgres: Server
beforeAll(async () => {
  postgres = await startPostgres({ settings: { autovacuum: "off" } })
})
afterAll(() => postgres?.stop())

const behindProxy = Effect.suspend(() =>
  Effect.acquireRelease(
    Effect.promise(() => startProxy(postgres.port)),
    (proxy) => Effect.promise(proxy.stop)
  ).pipe(Effect.map((proxy) => ({ proxy, url: postgres.url.replace(`:${postgres.port}`, `:${proxy.port}`) })))
)

describe("a relay's process", () => {
  /** Starts relays that all append to one file, which so holds the order of arrival. */
  const processes = (table: string) => {
    const folder = mkdtempSync(join(tmpdir(), "outbox-"))
    onTestFinished(() => rmSync(folder, { recursive: true }))
    const log = openSync(join(folder, "log"), "a")
    const start = (mode: string, options: Outbox.RelayOptions) => {
      const script = fileURLToPath(new URL("relayProcess.ts", import.meta.url))
      const args = ["--import", "tsx", script, postgres.url, table, mode, JSON.stringify(options)]
      const child = spawn(process.execPath, args, { stdio: ["pipe", "inherit", "inherit", log] })
      onTestFinished(() => void child.kill("SIGKILL"))
      return child
    }
    return { start, published: () => readFileSync(join(folder, "log"), "utf8").split("\n").slice(0, -1) }
  }

  it("is killed mid-publish, with default settings, and another relay sends its batch", () => {
    const table = freshTable()
    const { published, start } = processes(table)
    const body = Effect.gen(function* () {
      yield* send("x", "a/1", "a/2")
      const child = start("hang", {})
      yield* until("in flight", () => published().length === 2)
      child.kill("SIGKILL")
      const broker = makeBroker()
      yield* startRelay(broker.layer, {})
      yield* backlogIs(0)
      expect(broker.confirmed).toEqual(["x", "a/1", "a/2"])
      yield* found(`SELECT WHERE NOT EXISTS (SELECT FROM ${table}_claims WHERE seqs <> '{}')`)
    })
    return withOutbox(postgres.url, () => body, { table })
  })

  it("is frozen, loses its batch, and on waking cannot park what another relay holds", () => {
    const table = freshTable()
    const { published, start } = processes(table)
    const body = Effect.gen(function* () {
      yield* send("a/1", "a/2")
      const child = start("refuse", { claimTtl: "2 seconds", maxAttempts: 1 })
      yield* until("in flight", () => published().length === 1)
      child.kill("SIGSTOP")
      const confirm = yield* Deferred.make<void>()
      const broker = makeBroker(() => confirm)
      yield* Effect.scoped(
        Effect.gen(function* () {
          yield* startRelay(broker.layer, { ...quick, claimTtl: "1 hour", publishTimeout: "1 hour", grace: "0 millis" })
          yield* until("taken over", () => broker.offered.length === 1)
          child.kill("SIGCONT")
          // The woken relay parks this one, which shows that it is past settling the old batch.
          const refused = Effect.map(query(`SELECT FROM ${table} WHERE due_at = 'infinity'`), (rows) => rows.length > 0)
          yield* eventually(Effect.zipRight(send("probe"), refused))
          expect(new Set((yield* Outbox.listParked()).map(({ id }) => id))).toEqual(new Set(["probe"]))
          child.kill("SIGKILL")
          yield* Deferred.succeed(confirm, undefined)
          yield* until("a/2", () => broker.confirmed.includes("a/2"))
        })
      )
      expect(arrivals(broker.confirmed, "a")).toEqual(["a/1", "a/2"])
    })
    return withOutbox(postgres.url, () => body, { table })
  })

  it("is killed again and again beside another, and every message first arrives in order", () => {
    const table = freshTable()
    const { published, start } = processes(table)
    const keys = names("k", 20)
    const body = Effect.gen(function* () {
      const options = { ...quick, claimTtl: "500 millis", batchSize: 40 } as const
      const children = [start("confirm", options), start("confirm", options)]
      const sent: Array<string> = []
      for (let round = 0; round < 6; round++) {
        const batch = names("", 100).flatMap((n) => keys.map((key) => `${key}/${round}.${n}`))
        yield* send(...batch)
        sent.push(...batch)
        yield* until("progress", () => published().includes(batch[400]))
        children.shift()?.kill("SIGKILL")
        children.push(start("confirm", options))
      }
      yield* backlogIs(0)
      for (const key of keys) expect(arrivals(published(), key)).toEqual(arrivals(sent, key))
    })
    return withOutbox(postgres.url, () => body, { table })
  })
})

describe("a relay's connection", () => {
  it.each(["cut", "refuse", "blackHole", "dropNextReply"] as const)(
    "fails mid-publish (%s), and it carries on",
    (fault) =>
      withOutbox(postgres.url, (table) =>
        Effect.gen(function* () {
          const { proxy, url } = yield* behindProxy
          let faults = 0
          const broker = makeBroker(() => Effect.sync(() => faults++ === 0 && proxy[fault]()))
          yield* send("a/1", "a/2")
          yield* startRemoteRelay(url, table, broker.layer, { claimTtl: "1 second" })
          yield* until("the fault", () => faults > 0)
          yield* send("a/3", "x")
          // Long enough for the relay to give up on a silent statement.
          if (fault === "blackHole" || fault === "refuse") yield* Effect.sleep(fault === "refuse" ? 500 : 6000)
          proxy.restore()
          yield* backlogIs(0)
          expect(arrivals(broker.confirmed, "a")).toEqual(["a/1", "a/2", "a/3"])
          expect(broker.confirmed).toContain("x")
        })
      )
  )

  it("goes silent for good, and the relay replaces it, in a pool of one", () =>
    withOutbox(postgres.url, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker()
        yield* startRemoteRelay(postgres.url, table, broker.layer, { claimTtl: "1 second", listen: false })
        const [{ pid }] = yield* query(`SELECT pid FROM pg_stat_activity WHERE application_name = '${table}'`)
        // Between statements, where a backend of this test's own server holds no lock.
        const stopWhenIdle = Effect.gen(function* () {
          process.kill(Number(pid), "SIGSTOP")
          const locks = yield* query(`SELECT FROM pg_locks WHERE pid = ${pid}`)
          return locks.length === 0 || !process.kill(Number(pid), "SIGCONT")
        })
        yield* Effect.acquireRelease(eventually(stopWhenIdle), () =>
          Effect.sync(() => process.kill(Number(pid), "SIGCONT"))
        )
        yield* send("m")
        yield* backlogIs(0)
        expect(broker.confirmed).toEqual(["m"])
      })
    ))

  it("survives a crash of Postgres", () =>
    withOutbox(postgres.url, () =>
      Effect.gen(function* () {
        const restarted = yield* Deferred.make<void>()
        const broker = makeBroker(() => restarted)
        yield* send("a/1", "a/2")
        yield* startRelay(broker.layer, {})
        yield* until("in flight", () => broker.offered.length > 0)
        yield* Effect.promise(postgres.restart)
        yield* Deferred.succeed(restarted, undefined)
        yield* send("a/3")
        yield* backlogIs(0)
        expect(arrivals(broker.confirmed, "a")).toEqual(["a/1", "a/2", "a/3"])
      })
    ))

  it("was opened while Postgres was read-only, and the relay replaces it", () =>
    withOutbox(postgres.url, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker()
        yield* query(`CREATE ROLE ${table} LOGIN SUPERUSER`)
        const own = client(postgres.url.replace("//postgres@", `//${table}@`), { idleTimeout: "1 hour" })
        const outbox = yield* Layer.build(Layer.provideMerge(Outbox.layer({ source: "shop", table }), own))
        // As after a failover: the pool fills with connections that stay read-only, while new ones can write.
        yield* query(`ALTER ROLE ${table} SET default_transaction_read_only = on`)
        yield* query(`SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = '${table}'`)
        const fill = Effect.replicateEffect(
          Effect.flatMap(PgClient.PgClient, (sql) => sql.reserve),
          10
        )
        yield* Effect.provide(Effect.scoped(fill), outbox)
        yield* query(`ALTER ROLE ${table} RESET default_transaction_read_only`)
        yield* send("a/1", "a/2")
        yield* Effect.provide(startRelay(broker.layer, {}), outbox)
        yield* until("both are confirmed", () => broker.confirmed.length === 2)
        expect(broker.confirmed).toEqual(["a/1", "a/2"])
      })
    ))

  it("goes through PgBouncer in transaction mode, where no wake-up arrives", async () => {
    const bouncer = await startPgBouncer(postgres, { poolSize: 2 })
    onTestFinished(bouncer.stop)
    await withOutbox(bouncer.url, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker()
        yield* Effect.replicateEffect(startRemoteRelay(bouncer.url, table, broker.layer, {}), 2)
        for (const name of names("a/", 5)) {
          yield* found(`SELECT FROM ${table}_asleep WHERE last_value = 1`)
          yield* send(name)
          yield* backlogIs(0)
        }
        expect(broker.confirmed).toEqual(names("a/", 5))
      })
    )
  })

  it("defaults to SERIALIZABLE, and relays still send nothing twice", () =>
    withOutbox(`${postgres.url}?options=-c%20default_transaction_isolation%3Dserializable`, () =>
      Effect.gen(function* () {
        expect(yield* query("SHOW transaction_isolation")).toEqual([{ transaction_isolation: "serializable" }])
        const broker = makeBroker()
        yield* Effect.replicateEffect(startRelay(broker.layer, { ...quick, batchSize: 5, claimTtl: "1 minute" }), 3)
        yield* Effect.forEach(names("", 300), (n) => send(`m${n}`, `a/${n}`), { concurrency: 8 })
        yield* backlogIs(0)
        expect(broker.confirmed).toHaveLength(600)
      })
    ))
})

describe("waking", () => {
  const listener = (table: string) =>
    `FROM pg_stat_activity WHERE application_name = '${table}' AND query LIKE 'LISTEN%'`

  it("listens again after its LISTEN connection died, and meanwhile polls", () =>
    withOutbox(postgres.url, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker()
        yield* startRemoteRelay(postgres.url, table, broker.layer, {})
        yield* found(`SELECT ${listener(table)}`)
        const [{ pid }] = yield* query(`SELECT pid, pg_terminate_backend(pid, 60000) ${listener(table)}`)
        yield* found(`SELECT FROM ${table}_asleep WHERE last_value = 1`)
        yield* send("m")
        yield* backlogIs(0)
        yield* found(`SELECT ${listener(table)} AND pid <> ${pid}`)
        expect(broker.confirmed).toEqual(["m"])
      })
    ))

  it.each(["public.", ""])("is heard by a relay on a shared client after another closes, naming %jtable", (prefix) =>
    withOutbox(postgres.url, (table) =>
      Effect.gen(function* () {
        const broker = makeBroker()
        const outbox = Outbox.layer({ source: "shop", table: prefix + table })
        const shared = yield* Layer.build(Layer.provide(outbox, client(postgres.url, { applicationName: table })))
        const start = Effect.provide(startRelay(broker.layer, {}), shared)
        const asleep = found(`SELECT FROM ${table}_asleep WHERE last_value = 1`)
        // Once this relay's timers stop, only a NOTIFY can wake it.
        const clock = yield* Effect.clock
        const timers = yield* Effect.makeLatch(true)
        const sleep = (time) => Effect.zipRight(clock.sleep(time), timers.await)
        yield* Effect.withClock(start, Object.assign(Object.create(clock), { sleep }))
        yield* Effect.scoped(Effect.all([start, start, asleep, found(`SELECT ${listener(table)}`)]))
        yield* timers.close
        yield* Effect.sleep("100 millis")
        yield* send("m")
        yield* until("a message is sent", () => broker.confirmed.length > 0)
        expect(broker.confirmed).toEqual(["m"])
      })
    )
  )

  it("sends one NOTIFY for a sleeping relay, however many enqueues follow, and none otherwise", () =>
    withOutbox(postgres.url, (table) =>
      Effect.gen(function* () {
        const heard: Array<string | undefined> = []
        const spy = new pg.Client(postgres.url).on("notification", ({ payload }) => heard.push(payload))
        yield* Effect.addFinalizer(() => Effect.promise(() => spy.end()))
        yield* Effect.promise(() => spy.connect().then(() => spy.query("LISTEN effect_idempotency_outbox")))
        const asleep = found(`SELECT FROM ${table}_asleep WHERE last_value = 1 AND is_called`)
        yield* send("before")
        yield* Effect.scoped(Effect.zipRight(startRelay(makeBroker().layer, {}), asleep))
        for (const name of names("m", 10)) yield* send(name)
        yield* query("NOTIFY effect_idempotency_outbox, 'end'")
        yield* until("the end", () => heard.includes("end"))
        expect(heard).toEqual([`"${table}"`, "end"])
      })
    ))
})
