import { createServer } from "node:http"
import type { AddressInfo } from "node:net"
import * as NodeHttpServer from "@effect/platform-node/NodeHttpServer"
import * as HttpRouter from "@effect/platform/HttpRouter"
import * as HttpServer from "@effect/platform/HttpServer"
import { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as ManagedRuntime from "effect/ManagedRuntime"
import type { Open } from "../../harness/contestant.js"
import { Workload } from "../../harness/workload.js"
import { storageLayer } from "../layers.js"
import { host, path, underLoad } from "./serve.js"

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const pay = HttpServerRequest.pipe(
    Effect.flatMap((request) => request.json),
    Effect.map((body) =>
      HttpServerResponse.unsafeJson(workload.charge((body as { order: number }).order), { status: 201 })
    )
  )
  const router = HttpRouter.empty.pipe(HttpRouter.post(path, pay))
  const guarded = async (): Promise<Layer.Layer<never, unknown, HttpServer.HttpServer>> => {
    const HttpTier = await import("effect-idempotency/http")
    const guard = HttpTier.withIdempotency({ name: "shop", principal: (request) => request.headers["x-user"] ?? "" })
    return Layer.provide(HttpServer.serve(HttpRouter.use(router, guard)), await storageLayer(setting))
  }

  const server = createServer()
  const app = setting.variant === "unguarded" ? HttpServer.serve(router) : await guarded()
  const runtime = ManagedRuntime.make(
    Layer.provide(
      app,
      NodeHttpServer.layer(() => server, { host, port: 0 })
    )
  )
  await runtime.runtime()
  return underLoad(setting, workload, (server.address() as AddressInfo).port, () => runtime.dispose())
}

export default open
