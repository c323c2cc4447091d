import { HttpApp, HttpRouter, HttpServer, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Context, Effect, Layer, Runtime } from "effect"
import { describe, expect, it } from "vitest"
import { traceServices } from "../../src/compat/servicesRead.js"
import { listen, User } from "../http/harness.js"

class Tenant extends Context.Tag("Tenant")<Tenant, string>() {}

const servers = {
  "a Node server": async (app) =>
    fetch((await listen(Layer.provide(HttpServer.serve(app), Layer.succeed(Tenant, "north")))).url),
  "a web handler": (app) =>
    HttpApp.toWebHandlerRuntime(Runtime.provideService(Runtime.defaultRuntime, Tenant, "north"))(app)(
      new Request("http://127.0.0.1/")
    )
}

const order = "a Context lists the application's services, then the request, then middleware's"
const platform = "the keys of the request's own services start with @effect/platform/Http"

describe.each(Object.keys(servers))("on %s", (server) => {
  it.each([
    [order, User, true],
    [order, Tenant, false],
    ["a service is read with get() on the Context's Map", Effect.map(User, String), true],
    ["Effect's own services have keys that start with effect/", Effect.scope, false],
    [
      "a Context is copied by iterating over its Map",
      Effect.zip(User, Effect.provideService(Tenant, Tenant, "")),
      false
    ],
    [platform, Effect.zip(User, HttpServerRequest.HttpServerRequest), false],
    [platform, HttpRouter.params, false],
    [platform, HttpServerRequest.ParsedSearchParams, false]
  ])("%s (%#)", async (assumption, principal, expected) => {
    const route = Effect.contextWithEffect((context) =>
      traceServices(principal, context, (_, fromMiddleware) => HttpServerResponse.unsafeJson(fromMiddleware))
    )
    const response = await servers[server](
      HttpRouter.get(HttpRouter.empty, "/", Effect.provideService(route, User, "ann"))
    )
    expect(await response.json(), `src/compat/servicesRead.ts assumes that ${assumption}`).toBe(expected)
  })
})
