import {
  HttpApi,
  HttpApiBuilder,
  HttpApiEndpoint,
  HttpApiGroup,
  HttpApp,
  HttpLayerRouter,
  HttpMiddleware,
  HttpRouter,
  HttpServer,
  HttpServerResponse
} from "@effect/platform"
import { SqlClient } from "@effect/sql"
import { Cause, Effect, identity, Layer, Logger, ManagedRuntime, Stream } from "effect"
import { Storage } from "effect-idempotency"
import * as HttpTier from "effect-idempotency/http"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import { describe, expect, it, onTestFinished } from "vitest"
import { pgClient, unique } from "../support/storages.js"
import { created, Declined, freshStore, listen, read, toRequest } from "./harness.js"

const routerOf = (handler) => HttpRouter.post(HttpRouter.empty, "/charge", handler)
const api = HttpApi.make("a").add(HttpApiGroup.make("g").add(HttpApiEndpoint.post("charge", "/charge")))

const overSockets = (toLayer) => async (handler, middleware, runtime) => {
  const { url } = await listen(Layer.provide(toLayer(handler, middleware), Layer.succeedContext(runtime.context)))
  return (request) => fetch(toRequest(url, request))
}

const servers = {
  "HttpServer.serve": overSockets((handler, middleware) => HttpServer.serve(routerOf(handler), middleware)),
  "HttpApiBuilder.serve": overSockets((handler, middleware) =>
    HttpApiBuilder.serve(middleware).pipe(
      Layer.provide(HttpApiBuilder.api(api)),
      Layer.provide(HttpApiBuilder.group(api, "g", (all) => all.handle("charge", () => handler)))
    )
  ),
  "HttpLayerRouter.serve": overSockets((handler, middleware) =>
    HttpLayerRouter.serve(HttpLayerRouter.add("POST", "/charge", handler), {
      middleware,
      disableLogger: true,
      disableListenLog: true
    })
  ),
  toWebHandler: async (handler, middleware, runtime) => {
    const call = HttpApp.toWebHandlerRuntime(runtime)(routerOf(handler), middleware)
    return (request) => call(toRequest("http://127.0.0.1", request))
  }
}

describe.each(Object.keys(servers))("as the middleware of %s", (server) => {
  const start = async (
    handler,
    { around = identity, inside = identity, layer = MemoryStorage.layer(), ...options } = {}
  ) => {
    const store = ManagedRuntime.make(layer)
    onTestFinished(() => store.dispose())
    const guard = HttpTier.withIdempotency({ name: "shop", principal: null, ...options })
    const middleware = (app) => Effect.provide(around(guard(inside(app))), Logger.remove(Logger.defaultLogger))
    let runs = 0
    const counted = Effect.suspend(() => handler(++runs))
    const call = await servers[server](counted, middleware, await store.runtime())
    return { store, send: async (request?) => read(await call(request)), runs: () => runs }
  }

  it("sends no success for writes that were rolled back, and undoes those of an error", async () => {
    const table = unique()
    const query = (text: string) => Effect.flatMap(SqlClient.SqlClient, (sql) => sql.unsafe(text))
    // The first run breaks a constraint that is checked only at COMMIT.
    const handler = (run) =>
      Effect.zipRight(
        query(`INSERT INTO ${table} VALUES (${run})${run === 1 ? ", (1)" : ""}`),
        run === 3 ? new Declined({ run }) : created(run)
      )
    const layer = Layer.provideMerge(PostgresStorage.layer({ table: unique() }), pgClient({ maxConnections: 2 }))
    const app = await start(handler, { layer, transaction: PostgresStorage.transaction })
    await app.store.runPromise(query(`CREATE TABLE ${table} (run int UNIQUE DEFERRABLE INITIALLY DEFERRED)`))
    const statuses = []
    for (const key of ["a", "a", "a", "b", "b"]) statuses.push((await app.send({ key })).status)
    expect([statuses, app.runs()]).toEqual([[503, 201, 201, 402, 402], 3])
    expect(await app.store.runPromise(query(`SELECT run FROM ${table}`))).toEqual([{ run: 2 }])
  })

  it.each([undefined, PostgresStorage.transaction])(
    "sends no success through a transaction between it and the server's app, with transaction %j",
    async (transaction) => {
      const causes = []
      const app = await start(created, {
        layer: Layer.provideMerge(PostgresStorage.layer({ table: unique() }), pgClient({ maxConnections: 2 })),
        transaction,
        around: Effect.tapErrorCause((cause) => Effect.sync(() => causes.push(Cause.pretty(cause)))),
        inside: (inner) => Effect.flatMap(SqlClient.SqlClient, (sql) => sql.withTransaction(inner)),
        wait: "1 minute"
      })
      expect([(await app.send()).status, (await app.send()).status, app.runs()]).toEqual([500, 500, 2])
      expect(causes.join()).toContain("Move sql.withTransaction")
    }
  )

  it("sends no success for a run that lost its key", async () => {
    const worker = await freshStore()
    const other = await start(() => created(2), { layer: worker() })
    const takeOver = Effect.promise(async () => {
      const [{ key }] = await other.store.runPromise(Stream.runCollect(Storage.list()))
      await other.store.runPromise(Storage.forget(key, { force: true }))
      await other.send()
    })
    const app = await start((run) => Effect.as(takeOver, created(run)), { layer: worker() })
    expect(await app.send()).toMatchObject({ status: 503, reason: "claim-lost" })
    expect(await app.send()).toMatchObject({ text: '{"run":2}', replayed: true })
  })

  it("replays a stream", async () => {
    const app = await start((run) => HttpServerResponse.stream(Stream.make(Buffer.from(`${run}`))))
    expect([await app.send(), await app.send()]).toMatchObject([{ text: "1" }, { text: "1", replayed: true }])
  })

  it("runs each pre-response handler once, and the outer ones for a replay and a refusal too", async () => {
    const counting = (name: string) => {
      let calls = 0
      return HttpApp.appendPreResponseHandler((_, response) =>
        HttpServerResponse.setHeader(response, name, `${++calls}`)
      )
    }
    const [outer, inner] = [counting("x-outer"), counting("x-inner")]
    const ends = [
      Effect.die("bug"),
      HttpServerResponse.empty({ status: 503 }),
      new HttpTier.Problem({ reason: "in-flight", detail: "" }),
      created(4)
    ]
    const app = await start((run) => Effect.zipRight(inner, ends[run - 1]), {
      around: (guarded) => Effect.zipRight(outer, guarded),
      inside: HttpMiddleware.logger,
      wait: "1 minute"
    })
    const seen = []
    for (const request of [{}, {}, {}, {}, {}, { body: "2" }]) {
      const { headers, status } = await app.send(request)
      seen.push(`${status} ${headers["x-inner"]} ${headers["x-outer"]}`)
    }
    expect(seen).toEqual(["500 1 1", "503 2 2", "409 3 3", "201 4 4", "201 4 5", "422 undefined 6"])
  })

  it("stores no answer to an unknown route, and hands a defect to the middleware outside", async () => {
    const causes = []
    const around = Effect.tapErrorCause((cause) => Effect.sync(() => causes.push(Cause.pretty(cause))))
    const app = await start((run) => (run === 1 ? Effect.die("bug") : created(run)), { around, wait: "1 minute" })
    const statuses = []
    for (const path of ["/typo", "/charge", "/charge"]) statuses.push((await app.send({ path })).status)
    expect([statuses, causes.join()]).toEqual([[404, 500, 201], expect.stringContaining("bug")])
  })
})
