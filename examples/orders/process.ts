// One process: a service, or its relay. It has no code for crashes. main.ts starts it, and kills it.
import * as NodeRuntime from "@effect/platform-node/NodeRuntime"
import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Redacted } from "effect"
import * as Nats from "effect-idempotency/nats"
import * as Outbox from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import type { Role } from "./cluster.js"
import { databaseOf, Order, stream } from "./messages.js"
import { handlerOf } from "./services.js"

const { inbox, job, name, servers }: Role = JSON.parse(process.argv[2]!)
const connection = { servers: servers.nats }

const Service = Nats.layerConsumer(
  ({ payload, topic }) =>
    Effect.gen(function* () {
      const sql = yield* PgClient.PgClient
      const work = handlerOf(name, topic)(sql, payload)
      yield* inbox ? work : sql.withTransaction(work)
    }),
  {
    connection,
    stream,
    consumer: name,
    subscriber: name,
    payload: Order,
    format: "envelope",
    inbox,
    // With --no-inbox, messages have no key and so run unguarded.
    key: ({ id }) => (inbox ? id : null)
  }
).pipe(Layer.provide(PostgresStorage.layer()))

// A killed relay's batch is sent again after claimTtl. The default, 10 seconds, would make this show slow.
const Relay = Outbox.layerRelay({ claimTtl: "3 seconds" }).pipe(Layer.provide(Nats.layerPublisher({ connection })))

const Database = Layer.provideMerge(
  Outbox.layer({ source: name }),
  PgClient.layer({ url: Redacted.make(databaseOf(servers, name)), connectTimeout: "1 minute" })
)

process.on("disconnect", () => process.exit())
const serve = Effect.zipRight(
  Effect.sync(() => process.send?.("ready")),
  Effect.never
)
const running = Effect.gen(function* () {
  return yield* job === "service" ? Effect.provide(serve, Service) : Effect.provide(serve, Relay)
})
NodeRuntime.runMain(Effect.provide(running, Database))
