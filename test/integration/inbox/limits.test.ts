import { Cause, Effect, Exit } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import { afterAll, beforeAll, describe, expect, it } from "vitest"
import { type Server, startPgBouncer, startPostgres } from "../../../scripts/servers/index.js"
import { entries as ways, transactionContract } from "../../tiers/inbox/contract.js"
import { ids, messages, scenarioOn, tags, type World } from "../../tiers/inbox/harness.js"

let postgres: Server
let pgBouncer: Server
beforeAll(async () => {
  // Postgres's own default, which sizes its lock table.
  postgres = await startPostgres({ settings: { max_connections: "100" } })
  pgBouncer = await startPgBouncer(postgres, { poolSize: 4 })
})
afterAll(() => Promise.all([pgBouncer?.stop(), postgres.stop()]))

const batchOf = ({ name, write }: World, then: (ids: Array<string>) => Effect.Effect<void, string>) =>
  Inbox.batch(
    (unseen: ReadonlyArray<{ id: string }>) => {
      const given = unseen.map(({ id }) => id)
      return Effect.zipRight(write(...given), then(given))
    },
    { name }
  )

describe("through PgBouncer in transaction mode", () => {
  const scenario = scenarioOn(() => pgBouncer.url)
  transactionContract(scenario, ways.inbox)

  it(
    "overlapping batches from more workers than server connections commit all but the bad message once",
    scenario(function* (world) {
      const all = ids(200)
      const batch = batchOf(world, (given) => (given.includes(all[7]) ? Effect.fail("bad") : Effect.void))
      const workers = yield* Effect.replicateEffect(world.worker(), 6)
      yield* Effect.forEach(
        workers,
        (worker, n) => {
          const list = n % 2 === 0 ? all : all.toReversed()
          return Effect.map(worker(batch(messages(...list))), (exits) =>
            expect(tags(exits)).toEqual(list.map((id) => (id === all[7] ? "bad" : "ok")))
          )
        },
        { concurrency: "unbounded" }
      )
      expect(yield* world.entries).toEqual(all.toSpliced(7, 1))
    })
  )
})

it(
  "24 open batches of 1,000 fit in a default server's lock table",
  scenarioOn(() => postgres.url)(function* (world) {
    const lists = ids(24, "list").map((list) => ids(1000, list))
    const workers = yield* Effect.replicateEffect(world.worker({ client: { maxConnections: 2 } }), 12)
    const allOpen = yield* Effect.makeLatch()
    let open = 0
    const meet = () => (++open >= lists.length ? allOpen.open : allOpen.await)
    const deliveries = lists.map((list, n) =>
      // A batch that fails to open must not leave the others waiting.
      Effect.ensuring(workers[n % 12](batchOf(world, meet)(messages(...list))), allOpen.open)
    )
    const exits = (yield* Effect.all(deliveries, { concurrency: "unbounded" })).flat()
    expect(new Set(exits.filter(Exit.isFailure).map(({ cause }) => Cause.pretty(cause)))).toEqual(new Set())
    expect(yield* world.entries).toEqual(lists.flat())
  })
)

it(
  "messages queue for a connection for longer than the timeout, as long as the queue moves",
  scenarioOn(() => postgres.url)(
    function* ({ entries, name, write }) {
      const all = ids(130)
      const deliveries = all.map((id) => ways.inbox(id, Effect.delay(write(id), "100 millis"), { name }))
      yield* Effect.all(deliveries, { concurrency: "unbounded" })
      expect(yield* entries).toEqual(all)
    },
    { timeout: "12 seconds", client: { maxConnections: 1 } }
  )
)
