import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Logger, LogLevel, Schema } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { afterAll, beforeAll, describe, expect, it } from "vitest"
import { type Server, startPostgres } from "../../../scripts/servers/index.js"
import {
  arrivals,
  backlogIs,
  client,
  eventually,
  freshTable,
  makeBroker,
  messageOf,
  names
} from "../../outbox/harness.js"
import { query, quick, send, service, startRelay, transaction, until } from "../../outbox/harness.js"
import { fromRelease } from "../../support/release.js"
import { collectLogs, type Log } from "../../support/scenario.js"

let postgres: Server
let Old: typeof Outbox
beforeAll(async () => {
  postgres = await startPostgres()
  Old = await fromRelease("0.1.0", "/outbox")
})
afterAll(() => postgres?.stop())

const scenario = (body: (table: string, logs: Array<Log>) => Effect.Effect<unknown, unknown, unknown>) => () => {
  const logs: Array<Log> = []
  const program = Effect.scoped(body(freshTable(), logs)).pipe(
    Logger.withMinimumLogLevel(LogLevel.Error),
    Effect.provide([client(postgres.url), collectLogs(logs)])
  )
  return Effect.runPromise(program as Effect.Effect<unknown>)
}

/** A service that runs release 0.1.0, on a client of its own. */
const oldService = (table: string, source?: string, url = postgres.url) =>
  Effect.map(
    Layer.build(Layer.provideMerge(Old.layer({ table, source } as Outbox.Options), client(url))),
    (context) => {
      const sendAs = (own: string | undefined, ...ids: Array<string>) =>
        Effect.provide(
          transaction(
            Old.enqueue(
              Schema.String,
              ids.map((id) => ({ ...messageOf(id), source: own }))
            )
          ),
          context
        )
      return {
        sendAs,
        send: (...ids: Array<string>) => sendAs(undefined, ...ids),
        /** Relays until `done`. It parks the messages of the key `parked`, and finds the broker down for `failing`. */
        relay: (done: Effect.Effect<unknown, unknown, unknown>, confirmed: Array<string> = []) => {
          const publisher = Old.layerPublisher(({ id, orderingKey }): Effect.Effect<unknown, unknown> => {
            if (orderingKey === "parked") return Effect.fail(new Old.Unsendable({ message: "no route" }))
            return orderingKey === "failing" ? Effect.fail("down") : Effect.sync(() => confirmed.push(id))
          })
          const relay = Layer.provide(Old.layerRelay({ ...quick, maxAttempts: 1 }), publisher)
          return Effect.provide(Effect.provide(done, relay), context)
        }
      }
    }
  )

const hasRows = (table: string, where: string, count: number) =>
  eventually(Effect.map(query(`SELECT FROM ${table} WHERE ${where}`), (rows) => rows.length >= count))

/** Redrives and relays all of a service's messages, and gives their ids in the order of arrival. */
const drain = Effect.gen(function* () {
  const broker = makeBroker()
  yield* Outbox.redrive("all")
  yield* Effect.scoped(Effect.zipRight(startRelay(broker.layer, { ...quick, batchSize: 3 }), backlogIs(0)))
  return broker.confirmed
})

describe("an outbox that release 0.1.0 wrote", () => {
  for (const [before, after] of [
    ["shop", "shop"],
    [undefined, "shop"],
    [undefined, null]
  ] as const) {
    it(
      `goes out in order with newer messages, when the source ${before} becomes ${after}`,
      scenario((table) =>
        Effect.gen(function* () {
          const keys = ["parked", "failing", "ready"]
          const nth = (n: number) => keys.map((key) => `${key}/${n}`)
          const old = yield* oldService(table, before)
          for (const n of [0, 1, 2, 3]) yield* old.send(`parked/${n}`, `failing/${n}`)
          yield* old.relay(Effect.all([hasRows(table, "failures > 0", 2), hasRows(table, "due_at IS NULL", 2)]))
          yield* old.send(...names("ready/", 4), "no key")
          yield* old.sendAs("a source of its own", ...nth(4))

          const today = yield* service(table, after)
          yield* today(send(...nth(5)))
          yield* old.send(...nth(6))
          yield* today(send(...nth(7)))
          expect(yield* today(Outbox.listParked())).toMatchObject([{ id: "parked/0", error: "no route" }])
          const arrived = yield* today(drain)
          for (const key of keys) expect(arrivals(arrived, key)).toEqual(names(`${key}/`, 8))
          expect(arrived).toHaveLength(25)
        })
      )
    )
  }

  it(
    "is divided between two services, each key in order, also while they still run 0.1.0",
    scenario((table) =>
      Effect.gen(function* () {
        const [oldShop, oldBilling] = [yield* oldService(table, "shop"), yield* oldService(table, "billing")]
        for (const n of [0, 1, 2]) yield* Effect.all([oldShop.send(`parked/s${n}`), oldBilling.send(`parked/b${n}`)])
        yield* oldShop.relay(hasRows(table, "due_at IS NULL", 4))
        const [shop, billing] = [yield* service(table, "shop"), yield* service(table, "billing")]
        yield* Effect.all([oldShop.send("parked/s3"), oldBilling.send("parked/b3")])
        yield* Effect.all([shop(send("parked/s4")), billing(send("parked/b4"))])
        expect(yield* billing(drain)).toEqual(names("parked/b", 5))
        expect(yield* shop(drain)).toEqual(names("parked/s", 5))
      })
    )
  )

  it(
    "is not taken by a newcomer that starts first, which reports it",
    scenario((table, logs) =>
      Effect.gen(function* () {
        yield* (yield* oldService(table, "shop")).send("a/0", "a/1")
        const newcomer = yield* service(table, "billing")
        const broker = makeBroker()
        yield* newcomer(Effect.zipRight(send("a/theirs"), startRelay(broker.layer)))
        yield* until("a report, or a stolen message", () => logs.length > 0 || broker.offered.length > 1)
        expect(broker.offered).toEqual(["a/theirs"])
        expect(logs).toMatchObject([{ message: expect.stringContaining('source "shop", which has no relay') }])
        const shop = yield* service(table, "shop")
        expect(yield* shop(Effect.zipRight(send("a/2"), drain))).toEqual(["a/0", "a/1", "a/2"])
      })
    )
  )

  it(
    "still serves 0.1.0 after the upgrade, and both releases need no new grant",
    scenario((table) =>
      Effect.gen(function* () {
        yield* query(`${Old.migrationSql({ table })}; CREATE ROLE ${table} LOGIN;
          GRANT SELECT, INSERT, UPDATE, DELETE ON ${table}, ${table}_claims TO ${table};
          GRANT USAGE, UPDATE ON ${table}_asleep TO ${table}; GRANT EXECUTE ON FUNCTION ${table}_enqueue TO ${table}`)
        const asRole = postgres.url.replace("//postgres@", `//${table}@`)
        const start = Effect.provide(
          send("a/1"),
          Layer.provideMerge(Outbox.layer({ table, source: "shop" }), client(asRole))
        )
        expect((yield* Effect.flip(start)).message).toContain("migrationSql() as the table's owner")
        yield* query(
          `${Outbox.migrationSql({ table })}; REVOKE ALL ON FUNCTION ${table}_add, ${table}_lane_of FROM PUBLIC`
        )
        const old = yield* oldService(table, "shop", asRole)
        yield* Effect.all([old.send("a/0"), start, old.send("a/2")])
        const confirmed: Array<string> = []
        yield* old.relay(
          until("all are sent", () => confirmed.length === 3),
          confirmed
        )
        expect(confirmed).toEqual(names("a/", 3))
      })
    )
  )

  it(
    "is upgraded again if 0.1.0's migration has been run over it",
    scenario((table) =>
      Effect.gen(function* () {
        const sql = yield* PgClient.PgClient
        yield* service(table, "shop")
        yield* sql.unsafe(Old.migrationSql({ table }))
        const [shop, billing] = [yield* service(table, "shop"), yield* service(table, "billing")]
        yield* Effect.all([shop(send("a/shop")), billing(send("a/billing"))])
        expect([yield* billing(drain), yield* shop(drain)]).toEqual([["a/billing"], ["a/shop"]])
      })
    )
  )
})
