import * as PgClient from "@effect/sql-pg/PgClient"
import type { SqlClient } from "@effect/sql/SqlClient"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { Socket } from "node:net"
import { describe } from "../../storage/failure.js"
import { batchesUnderWay, queryRows } from "./backend.js"
import type { Table } from "./migrate.js"

const identify = (sql: SqlClient, table: Table): Effect.Effect<string | null | undefined, unknown> =>
  queryRows(sql, "SELECT concat_ws(' ', current_database(), current_user, to_regclass($1)::oid)", [table.name]).pipe(
    Effect.map((rows) => rows[0]?.[0])
  )

/**
 * A few connections of the Layer's own, made from the client's settings. On the application's pool, busy handlers would
 * starve their own renewals, and an `"outside"` guard would wait for the connection that its transaction holds.
 */
export const ownPool = (
  shared: PgClient.PgClient,
  table: Table,
  timeout: number
): Effect.Effect<SqlClient, never, Scope.Scope> =>
  Effect.gen(function* () {
    const config: PgClient.PgClientConfig = {
      ...shared.config,
      // One more for the sweeper and for operators. They open on demand.
      maxConnections: batchesUnderWay + 1,
      minConnections: 0,
      // A connection that has gone silent must not keep its place in so small a pool.
      stream: () => {
        const stream = shared.config.stream?.() ?? new Socket()
        return stream instanceof Socket
          ? stream.setTimeout(Math.min(2 * timeout, 2 ** 31 - 1), () => stream.destroy())
          : stream
      }
    }
    const own = Context.get(yield* Layer.build(PgClient.layer(config)), PgClient.PgClient)
    const isSame = (yield* identify(own, table)) === (yield* identify(shared, table))
    return isSame ? own : yield* Effect.fail("they lead to another table or role")
  }).pipe(
    // A pool given to `PgClient.layerFromPool` can have hooks or a password function that its settings do not show.
    Effect.catchAll((cause) =>
      Effect.logWarning(
        "PostgresStorage shares the application's pool, as it could not use the client's settings itself. Keep a connection free for it"
      ).pipe(Effect.annotateLogs({ detail: describe(cause) }), Effect.as(shared))
    )
  )
