import type { SqlClient } from "@effect/sql/SqlClient"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Schedule from "effect/Schedule"
import { randomUUID } from "node:crypto"
import { isReadOnly, refusal, type Rows } from "../../compat/postgres.js"
import { queryOn } from "../../sql/query.js"
import { backlogSql, toBacklog } from "../operate.js"
import type { RelaySettings } from "../relay/options.js"
import type { Service } from "../service.js"
import type { Batch, Store } from "../Store.js"
import { inRelay } from "../table.js"
import { batchBytes, type Claimed, claimSql, type Target } from "./claim.js"
import { Search, take } from "./Search.js"
import { readSql, renewSql, settleSql, shelveSql, strandedSql, toRows } from "./statements.js"
import { watch } from "./watch.js"

// The rest of the pool is the application's.
const maxConnections = 3
const shortestTimeout = 5000
// As many as a default pool can hold, so that one call gets past all of its read-only connections.
const readOnlyRetries = 10
const keysPerShelving = 100

// An outbox swings between empty and huge, so its statistics are always wrong. Each query has one index that fits.
const planning = ["enable_seqscan = off", "enable_bitmapscan = off", "jit = off", "max_parallel_workers_per_gather = 0"]

/** Each call is one round trip, so a frozen relay holds no lock, and PgBouncer's transaction mode is enough. */
const makeRun = (sql: SqlClient, timeout: number): ((...statements: ReadonlyArray<string>) => Rows) => {
  const connections = Effect.unsafeMakeSemaphore(maxConnections)
  const settings = [...planning, `statement_timeout = ${Math.min(timeout, 2 ** 31 - 1)}`, `${inRelay} = 'on'`]
  const preamble = settings.map((setting) => `SET LOCAL ${setting}`)
  return (...statements) =>
    queryOn(sql)([...preamble, ...statements]).pipe(
      Effect.retry({ while: isReadOnly, times: readOnlyRetries, schedule: Schedule.spaced("100 millis") }),
      connections.withPermits(1),
      Effect.interruptible,
      Effect.timeoutFail({ duration: timeout, onTimeout: () => refusal(`Postgres did not answer in ${timeout} ms`) })
    )
}

/** One relay's view of an outbox in Postgres. */
export const makeStore = (outbox: Service, settings: RelaySettings): Store => {
  const { table } = outbox
  const run = makeRun(outbox.sql, Math.max(settings.claimTtl, shortestTimeout))
  const search = new Search(settings.batchSize)
  let isDrained = false

  const toBatch = (token: string, target: Target, claimed: Claimed): Batch => ({
    token,
    fullness: Math.min(1, Math.max(claimed.count / settings.batchSize, claimed.bytes / batchBytes)),
    read: Effect.map(run(readSql(table, token)), toRows),
    settle: (results) =>
      Effect.map(run(...settleSql(table, token, results)), () => {
        search.settled({ target, claimed, results })
        return search.toFollow.size > 0
      })
  })

  const claim: Store["claim"] = Effect.gen(function* () {
    // Shelving waits until there is nothing to publish.
    if (isDrained && search.toShelve.size > 0) {
      const unfinished = yield* run(shelveSql(table, take(search.toShelve, keysPerShelving)))
      for (const [key, seq] of unfinished) search.toShelve.set(key!, seq!)
    }
    const token = randomUUID()
    const target = search.next(yield* Clock.currentTimeMillis)
    const [row] = yield* run(...claimSql(outbox, settings, token, target))
    const claimed = JSON.parse(String(row?.[0])) as Claimed
    search.record(claimed, yield* Clock.currentTimeMillis)
    isDrained = claimed.atEnd && search.toFollow.size === 0
    const batch = claimed.count > 0 ? toBatch(token, target, claimed) : undefined
    return { batch, hasMore: !isDrained || search.toShelve.size > 0 }
  })

  return {
    name: table.name,
    claim,
    renew: (tokens) => run(...renewSql(outbox, settings.claimTtl, tokens)),
    watch: (onEnqueue) => watch(outbox, settings.listen, run, onEnqueue),
    backlog: Effect.map(run("SET LOCAL enable_seqscan = on", backlogSql(outbox)), toBacklog),
    strandedSources: (age) => Effect.map(run(strandedSql(outbox, age)), (rows) => rows.flat())
  }
}
