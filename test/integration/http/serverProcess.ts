// A payments server in its own process. It tells its parent its port, and then of each charge.
import { HttpRouter, HttpServer, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { NodeHttpServer, NodeRuntime } from "@effect/platform-node"
import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Redacted } from "effect"
import * as HttpTier from "effect-idempotency/http"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { randomUUID } from "node:crypto"
import { createServer } from "node:http"

const url = process.argv[2]!
const storage = url.startsWith("redis")
  ? RedisStorage.layer({ url })
  : Layer.provide(PostgresStorage.layer(), PgClient.layer({ url: Redacted.make(url) }))

const pay = Effect.gen(function* () {
  const { order } = yield* Effect.flatMap(HttpServerRequest.HttpServerRequest, (request) => request.json)
  const charge = { order, id: randomUUID() }
  yield* Effect.async((resume) => void process.send!(charge, () => resume(Effect.void)))
  // Some outlast the client's first pause, so that its retry finds them in flight.
  yield* Effect.sleep(order % 10 === 0 ? "400 millis" : "5 millis")
  return HttpServerResponse.unsafeJson(charge, { status: 201 })
})

const server = createServer().on("listening", () => process.send!({ port: server.address().port }))
process.on("disconnect", () => process.exit())

HttpRouter.empty.pipe(
  HttpRouter.post("/payments", pay),
  HttpRouter.use(HttpTier.withIdempotency({ name: "shop", principal: null, required: true })),
  HttpServer.serve(),
  Layer.provide(NodeHttpServer.layer(() => server, { host: "127.0.0.1", port: 0 })),
  Layer.provide(storage),
  Layer.launch,
  NodeRuntime.runMain
)
