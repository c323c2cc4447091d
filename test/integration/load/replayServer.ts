// Serves a response of 1 MB, whole or as a stream, and a small one, behind the guard with default settings.
import { HttpRouter, HttpServer, HttpServerResponse } from "@effect/platform"
import { NodeHttpServer } from "@effect/platform-node"
import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Redacted, Stream } from "effect"
import * as HttpTier from "effect-idempotency/http"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { randomBytes } from "node:crypto"
import { createServer } from "node:http"

const [url, way] = process.argv.slice(2) as [string, string]
const text = randomBytes(750_000).toString("base64")

let runs = 0
const large = Effect.sync(() => {
  runs++
  return way === "stream" ? HttpServerResponse.stream(Stream.make(Buffer.from(text))) : HttpServerResponse.text(text)
})
const transaction = way === "transaction" ? PostgresStorage.transaction : undefined
const storage = url.startsWith("redis")
  ? RedisStorage.layer({ url })
  : Layer.provide(PostgresStorage.layer(), PgClient.layer({ url: Redacted.make(url) }))

const server = createServer()
process.on("message", () => process.send!({ runs, residentMb: process.resourceUsage().maxRSS >> 10 }))

await HttpRouter.empty.pipe(
  HttpRouter.post("/large", large),
  HttpRouter.post("/small", HttpServerResponse.text("ok")),
  HttpRouter.use(HttpTier.withIdempotency({ name: "shop", principal: null, transaction })),
  HttpServer.serve(),
  Layer.provide([storage, NodeHttpServer.layer(() => server, { host: "127.0.0.1", port: 0 })]),
  Layer.tap(() => Effect.sync(() => process.send!(server.address()!))),
  Layer.launch,
  Effect.runPromise
)
