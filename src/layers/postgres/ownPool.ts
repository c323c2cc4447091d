import * as PgClient from "@effect/sql-pg/PgClient"
import type { Connection } from "@effect/sql/SqlConnection"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Scope from "effect/Scope"
import { Socket } from "node:net"
import { describe } from "../../core/failure.js"
import { dropWhenSilent } from "../silence.js"
import { batchesUnderWay } from "./backend.js"
import type { Table } from "../../sql/migrate.js"
import { type Query, queryOn, runOn } from "./query.js"

interface Lease {
  readonly connection: Connection
  readonly scope: Scope.CloseableScope
}

// Going back to the pool between statements costs as much as a statement, so a busy Layer does it only this often.
const leaseMillis = 100

const identify = (query: Query, table: Table): Effect.Effect<unknown, unknown> =>
  Effect.map(
    query("SELECT concat_ws(' ', current_database(), current_user, to_regclass($1)::oid)", [table.name]),
    (rows) => rows[0]?.[0]
  )

/**
 * A few connections of the Layer's own, made from the client's settings. On the application's pool, busy handlers would
 * starve their own renewals, and an `"outside"` guard would wait for the connection that its transaction holds.
 */
export const ownPool = (
  shared: PgClient.PgClient,
  table: Table,
  timeout: number
): Effect.Effect<Query, never, Scope.Scope> =>
  Effect.gen(function* () {
    const own = yield* connect(shared.config, timeout)
    const isSame = (yield* identify(own, table)) === (yield* identify(queryOn(shared), table))
    return isSame ? own : yield* Effect.fail("they lead to another table or role")
  }).pipe(
    // A pool given to `PgClient.layerFromPool` can have hooks or a password function that its settings do not show.
    Effect.catchAll((cause) =>
      Effect.logWarning(
        "PostgresStorage shares the application's pool, as it could not use the client's settings itself. Keep a connection free for it"
      ).pipe(Effect.annotateLogs({ detail: describe(cause) }), Effect.as(queryOn(shared)))
    )
  )

const connect = (settings: PgClient.PgClientConfig, timeout: number): Effect.Effect<Query, unknown, Scope.Scope> =>
  Effect.gen(function* () {
    const running = new Set<{ readonly since: number }>()
    const isStuck = (): boolean => performance.now() - (running.values().next().value?.since ?? Infinity) > timeout
    const layer = PgClient.layer({
      ...settings,
      // One more for the sweeper and for operators. They open on demand.
      maxConnections: batchesUnderWay + 1,
      minConnections: 0,
      // Longer than the sweeper's pause, so that a quiet Layer does not reconnect for each sweep.
      idleTimeout: settings.idleTimeout ?? "30 seconds",
      // A connection that has gone silent under a statement must not keep its place in so small a pool.
      stream: () => {
        const stream = settings.stream?.() ?? new Socket()
        if (!(stream instanceof Socket)) return stream
        const stop = dropWhenSilent(() => (isStuck() ? stream : undefined), timeout)
        return stream.on("close", stop)
      }
    })
    const sql = Context.get(yield* Layer.build(layer), PgClient.PgClient)

    const idle: Array<Lease> = []
    let waiting = 0
    let timer: NodeJS.Timeout | undefined
    const giveBack = (lease: Lease): Effect.Effect<void> => Scope.close(lease.scope, Exit.void)
    const giveBackIdle = Effect.suspend(() => {
      clearTimeout(timer)
      timer = undefined
      return Effect.forEach(idle.splice(0), giveBack, { discard: true })
    })
    let closed = false
    yield* Effect.addFinalizer(() => {
      closed = true
      return giveBackIdle
    })

    const newLease = Effect.flatMap(Scope.make(), (scope) => {
      waiting++
      return Scope.extend(sql.reserve, scope).pipe(
        Effect.map((connection): Lease => ({ connection, scope })),
        Effect.ensuring(Effect.sync(() => waiting--))
      )
    })

    const run = (lease: Lease, ...[text, params]: Parameters<Query>): ReturnType<Query> => {
      const statement = { since: performance.now() }
      running.add(statement)
      return Effect.matchCauseEffect(runOn(lease.connection, text, params), {
        onFailure: (cause) => {
          running.delete(statement)
          return Effect.zipRight(giveBack(lease), Effect.failCause(cause))
        },
        onSuccess: (rows) => {
          running.delete(statement)
          if (waiting > 0 || closed) return Effect.as(giveBack(lease), rows)
          idle.push(lease)
          timer ??= setTimeout(() => Effect.runFork(giveBackIdle), leaseMillis).unref()
          return Exit.succeed(rows)
        }
      })
    }

    return (text, params) =>
      Effect.suspend(() => {
        const lease = idle.pop()
        return lease === undefined
          ? Effect.flatMap(newLease, (made) => run(made, text, params))
          : run(lease, text, params)
      })
  })
