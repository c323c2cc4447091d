import * as PgClient from "@effect/sql-pg/PgClient"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { Socket } from "node:net"
import { type Connection, reserve, type Rows } from "../../compat/postgres.js"
import { describe } from "../../core/failure.js"
import { type Query, queryOn, queryOver } from "../../sql/query.js"
import type { Table } from "../../sql/Table.js"
import { dropWhenSilent, repeatInRealTime } from "../silence.js"
import { batchesUnderWay } from "./backend.js"

// Going back to the pool between statements costs as much as a statement, so a busy Layer does it only this often.
const giveBackInterval = "100 millis"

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
    const identity = "SELECT concat_ws(' ', current_database(), current_user, to_regclass($1)::oid)"
    const [ours, theirs] = yield* Effect.forEach([own, queryOn(shared)], (query) => query(identity, [table.name]))
    return ours?.[0]?.[0] === theirs?.[0]?.[0] ? own : yield* Effect.fail("they lead to another table or role")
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
    const sockets = new Set<Socket>()
    const layer = PgClient.layer({
      ...settings,
      // One more for the sweeper and for operators. They open on demand.
      maxConnections: batchesUnderWay + 1,
      minConnections: 0,
      // Longer than the sweeper's pause, so that a quiet Layer does not reconnect for each sweep.
      idleTimeout: settings.idleTimeout ?? "30 seconds",
      stream: () => {
        const stream = settings.stream?.() ?? new Socket()
        if (stream instanceof Socket) sockets.add(stream.on("close", () => sockets.delete(stream)))
        return stream
      }
    })
    const sql = Context.get(yield* Layer.build(layer), PgClient.PgClient)
    // A connection that has gone silent under a statement must not keep its place in so small a pool.
    const isStuck = (): boolean => performance.now() - (running.values().next().value?.since ?? Infinity) > timeout
    yield* dropWhenSilent(() => (isStuck() ? sockets : []), timeout)

    const idle: Array<Connection> = []
    const hasIdle = yield* Effect.makeLatch()
    const giveBackIdle = Effect.suspend(() => Effect.forEach(idle.splice(0), (connection) => connection.giveBack))
    let waiting = 0
    let isClosed = false
    yield* Effect.addFinalizer(() => {
      isClosed = true
      return giveBackIdle
    })
    const giveBackRound = Effect.uninterruptible(Effect.zipRight(hasIdle.close, giveBackIdle))
    yield* repeatInRealTime(hasIdle.whenOpen(Effect.delay(giveBackRound, giveBackInterval)))

    const useThenKeep = (connection: Connection, use: (connection: Connection) => Rows): Rows => {
      const statement = { since: performance.now() }
      running.add(statement)
      return Effect.flatMap(Effect.exit(use(connection)), (exit) => {
        running.delete(statement)
        if (exit._tag === "Failure" || waiting > 0 || isClosed) return Effect.zipRight(connection.giveBack, exit)
        idle.push(connection)
        hasIdle.unsafeOpen()
        return exit
      })
    }

    return queryOver((use) =>
      Effect.suspend(() => {
        const kept = idle.pop()
        if (kept !== undefined) return useThenKeep(kept, use)
        waiting++
        const stopWaiting = Effect.sync(() => waiting--)
        return Effect.flatMap(Effect.ensuring(reserve(sql), stopWaiting), (connection) => useThenKeep(connection, use))
      })
    )
  })
