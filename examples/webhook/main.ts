// A webhook receiver and its sender, on a throwaway Postgres: npx tsx examples/webhook/main.ts
import { HttpServer } from "@effect/platform"
import { NodeHttpServer, NodeRuntime } from "@effect/platform-node"
import { PgClient } from "@effect/sql-pg"
import { Console, Effect, Layer, Redacted } from "effect"
import * as PostgresStorage from "effect-idempotency/postgres"
import { randomUUID } from "node:crypto"
import { createServer } from "node:http"
import { startPostgres } from "../../scripts/servers/index.js"
import { createTable, receiver } from "./receiver.js"
import { sign } from "./signature.js"

const secret = Redacted.make<string>(randomUUID())

const Database = Effect.acquireRelease(
  Effect.promise(() => startPostgres()),
  ({ stop }) => Effect.promise(stop)
).pipe(
  Effect.map(({ url }) => PgClient.layer({ url: Redacted.make(url), connectTimeout: "1 minute" })),
  Layer.unwrapScoped
)

const Receiver = HttpServer.serve(receiver(secret)).pipe(
  Layer.provideMerge(NodeHttpServer.layer(createServer, { host: "127.0.0.1", port: 0 })),
  Layer.provide(PostgresStorage.layer()),
  Layer.provideMerge(Database)
)

/** Delivers an event as a sender does: again, while the answer is a 5xx. */
const send = (id: string, cents: number, signedWith = secret) =>
  HttpServer.addressFormattedWith((address) =>
    Effect.promise(async () => {
      const body = Buffer.from(JSON.stringify({ id, account: "ann", cents }))
      const headers = sign(signedWith, body, Math.floor(Date.now() / 1000))
      return (await fetch(`${address}/webhook`, { method: "POST", body, headers })).status
    })
  ).pipe(Effect.repeat({ while: (status) => status >= 500, times: 5 }))

Effect.gen(function* () {
  const sql = yield* PgClient.PgClient
  yield* createTable
  yield* Console.log(`A forged evt-1: ${yield* send("evt-1", 1_000_000, Redacted.make("a guess"))}`)
  const copies = yield* Effect.replicateEffect(send("evt-1", 500), 3, { concurrency: 3 })
  yield* Console.log(`The real evt-1, three times at once: ${copies.join(" ")}`)
  yield* Console.log(`evt-2: ${yield* send("evt-2", 250)}`)
  yield* Console.log(`evt-1 again: ${yield* send("evt-1", 500)}`)
  const credits = yield* sql<{ cents: number }>`SELECT cents FROM credits ORDER BY cents DESC`
  yield* Console.log(`Credits: ${credits.map(({ cents }) => cents).join(" + ")}`)
}).pipe(Effect.provide(Receiver), NodeRuntime.runMain)
