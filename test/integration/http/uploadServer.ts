// A guarded server in its own process. Asked by its parent, it reports on itself since the last time.
import { HttpRouter, HttpServer, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { NodeHttpServer, NodeRuntime } from "@effect/platform-node"
import { Effect, Layer, Option } from "effect"
import * as HttpTier from "effect-idempotency/http"
import * as MemoryStorage from "effect-idempotency/memory"
import { readFileSync } from "node:fs"
import { createServer } from "node:http"

// The main thread's time on a processor, where Linux tells it. Unlike the clock, it leaves other processes out.
const busyMillis =
  process.platform === "linux"
    ? () => Number(readFileSync("/proc/thread-self/schedstat", "utf8").split(" ")[0]) / 1e6
    : () => performance.now()

let runs = 0
let longestTurn = 0
let lastTurn = busyMillis()
let since = lastTurn
setInterval(() => {
  const now = busyMillis()
  longestTurn = Math.max(longestTurn, now - lastTurn)
  lastTurn = now
}, 1)

process.on("message", () => {
  process.send!({ runs, longestTurn, busy: lastTurn - since, peakMegabytes: process.resourceUsage().maxRSS / 1024 })
  ;[runs, longestTurn, since] = [0, 0, lastTurn]
})
process.on("disconnect", () => process.exit())
const server = createServer().on("listening", () => process.send!({ port: server.address().port }))

HttpRouter.empty.pipe(
  HttpRouter.post(
    "/",
    Effect.sync(() => HttpServerResponse.text(`${++runs}`, { status: 201 }))
  ),
  HttpRouter.use(HttpTier.withIdempotency({ name: "uploads", principal: null })),
  HttpRouter.use(HttpServerRequest.withMaxBodySize(Option.fromNullable(process.argv[2]).pipe(Option.map(Number)))),
  HttpServer.serve(),
  Layer.provide(NodeHttpServer.layer(() => server, { host: "127.0.0.1", port: 0, backlog: 4096 })),
  Layer.provide(MemoryStorage.layer()),
  Layer.launch,
  NodeRuntime.runMain
)
