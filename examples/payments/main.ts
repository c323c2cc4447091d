import { HttpServer } from "@effect/platform"
import { NodeHttpServer, NodeRuntime } from "@effect/platform-node"
import { Config, Layer } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import { createServer } from "node:http"
import { ServerLive } from "./server.js"

const address = { host: Config.succeed("127.0.0.1"), port: Config.withDefault(Config.integer("PORT"), 3000) }

ServerLive.pipe(
  HttpServer.withLogAddress,
  Layer.provide(NodeHttpServer.layerConfig(createServer, address)),
  // Several servers would share Redis or Postgres instead.
  Layer.provide(MemoryStorage.layer()),
  Layer.launch,
  NodeRuntime.runMain
)
