import type { PgClient } from "@effect/sql-pg"
import { Effect, Layer } from "effect"
import * as PostgresStorage from "effect-idempotency/postgres"
import pg from "pg"
import { inject } from "vitest"
import { patient, start } from "./scenario.js"
import { pgClient } from "./storages.js"

/** A Postgres Layer and its client, until the test ends. */
export const postgresWorker = (options: PostgresStorage.Options, client: PgClient.PgClientConfig = {}) =>
  start(
    PostgresStorage.layer({ ...patient, ...options }).pipe(
      Layer.provideMerge(pgClient({ maxConnections: 2, connectTimeout: "100 seconds", ...client }))
    )
  )

/** An operator's session on the shared server: it runs SQL, and gives the rows as arrays. */
export const session = Effect.acquireRelease(
  Effect.tap(
    Effect.sync(() => new pg.Client(inject("postgresUrl"))),
    (client) => Effect.promise(() => client.connect())
  ),
  (client) => Effect.promise(() => client.end())
).pipe(
  Effect.map(
    (client) => (text: string) => Effect.promise(async () => (await client.query({ text, rowMode: "array" })).rows)
  )
)
