import { HttpApp, HttpLayerRouter, HttpMiddleware, HttpRouter, HttpServer, HttpServerResponse } from "@effect/platform"
import { SqlClient } from "@effect/sql"
import { Effect, Layer, Schema, Stream } from "effect"
import * as HttpTier from "effect-idempotency/http"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { describe, expect, inject, it, onTestFinished } from "vitest"
import { startProxy } from "../../scripts/servers/index.js"
import { pgClient, unique } from "../support/storages.js"
import { authenticate, created, Declined, forms, inMemory, listen, read, start, toRequest, User } from "./harness.js"

const setHeader = (name: string, value: () => string) =>
  HttpApp.appendPreResponseHandler((_, response) => HttpServerResponse.setHeader(response, name, value()))

describe.each(inMemory)("$name", (setup) => {
  it("stores what the handler's pre-response handlers add, and runs the outer ones afresh", async () => {
    let outers = 0
    let inners = 0
    const cors = HttpMiddleware.cors({ allowedOrigins: ["https://a.test", "https://b.test"] })
    const outer = (app) =>
      cors(
        Effect.zipRight(
          setHeader("x-outer", () => `${++outers}`),
          app
        )
      )
    const handler = (run) =>
      Effect.zipRight(
        setHeader("x-inner", () => `${++inners}`),
        run === 1 ? Effect.fail("down") : created(run)
      )
    const app = await start(setup, handler, { outer })
    const seen = []
    for (const origin of ["https://a.test", "https://a.test", "https://b.test"]) {
      const { headers, status } = await app.send({ headers: { origin } })
      seen.push([status, headers["x-inner"], headers["x-outer"], headers["access-control-allow-origin"]])
    }
    expect(seen).toEqual([
      [500, "1", "1", "https://a.test"],
      [201, "2", "2", "https://a.test"],
      [201, "2", "3", "https://b.test"]
    ])
    expect((await app.send({ body: "2" })).headers["x-outer"]).toBe("4")
  })

  it("runs a pre-response handler that the principal adds afresh for each request", async () => {
    let calls = 0
    const principal = Effect.as(
      setHeader("x-renewed", () => `${++calls}`),
      "alice"
    )
    const app = await start(setup, created, { principal, outer: HttpMiddleware.cors() })
    expect([(await app.send()).headers["x-renewed"], (await app.send()).headers["x-renewed"]]).toEqual(["1", "2"])
  })

  it("hands a passing failure to the middleware outside, unchanged", async () => {
    const outer = Effect.catchAll((error) => HttpServerResponse.text(error, { status: 502 }))
    const app = await start(setup, (run) => Effect.fail(`down ${run}`), { outer })
    expect([(await app.send()).text, (await app.send()).text]).toEqual(["down 1", "down 2"])
  })

  it("takes a principal from a function, an Effect that fails, or null", async () => {
    const byHeader = await start(setup, created, { principal: ({ headers }) => headers["x-tenant"] })
    expect((await byHeader.send()).reason).toBe("no-principal")
    expect((await byHeader.send({ headers: { "x-tenant": "t" } })).status).toBe(201)
    const failing = await start(setup, created, { principal: () => new Declined({ run: 0 }) })
    expect([(await failing.send()).status, failing.runs()]).toEqual([402, 0])
    const single = await start(setup, created, { principal: null })
    await single.send()
    expect(await single.records()).toEqual(["idempotency:http:shop:k"])
  })

  it("releases for a raw web Response by its own status", async () => {
    const app = await start(setup, () => HttpServerResponse.raw(new Response("down", { status: 503 })))
    expect([(await app.send()).status, (await app.send()).replayed, app.runs()]).toEqual([503, false, 2])
  })
})

describe.each(forms)("%s", (form) => {
  it("answers 503 while storage is away, and does not run", async () => {
    const proxy = await startProxy(Number(new URL(inject("redisUrl")).port))
    onTestFinished(proxy.stop)
    const layer = RedisStorage.layer({
      url: `redis://127.0.0.1:${proxy.port}`,
      keyPrefix: unique(),
      timeout: "2 seconds"
    })
    const app = await start({ form }, created, { layer })
    proxy.blackHole()
    const refused = await app.send()
    expect(refused).toMatchObject({ status: 503, reason: "storage-unavailable", headers: { "retry-after": "1" } })
    expect([app.runs(), refused.text.includes("idempotency:http")]).toEqual([0, false])
    expect(app.logs.join()).toContain("Storage failed to claim")
    proxy.restore()
    expect((await app.settled()).status).toBe(201)
  })

  it("commits the response with the handler's writes, and undoes them on a release or an error", async () => {
    const table = unique()
    const query = (text: string) => Effect.flatMap(SqlClient.SqlClient, (sql) => sql.unsafe(text))
    const streamed = HttpServerResponse.stream(Stream.make(Buffer.from("csv")))
    const ends = [HttpServerResponse.empty({ status: 503 }), created(2), new Declined({ run: 3 }), streamed]
    const handler = (run) => Effect.zipRight(query(`INSERT INTO ${table} VALUES (${run})`), ends[(run - 1) % 4])
    const layer = Layer.provideMerge(PostgresStorage.layer({ table: unique() }), pgClient({ maxConnections: 2 }))
    const app = await start({ form }, handler, { layer, transaction: PostgresStorage.transaction })
    await app.store.runPromise(query(`CREATE TABLE ${table} (run int)`))
    const statuses = []
    for (const key of ["a", "a", "a", "b", "b", "c", "c", null, null]) statuses.push((await app.send({ key })).status)
    expect(statuses).toEqual([503, 201, 201, 402, 402, 200, 200, 503, 201])
    const rows = await app.store.runPromise(query(`SELECT run FROM ${table} ORDER BY run`))
    expect(rows.map(({ run }) => run)).toEqual([2, 4, 6])
  })
})

describe("the router's form", () => {
  const serve = async (layer) => {
    const { url } = await listen(Layer.provide(layer, MemoryStorage.layer()))
    return async (request?) => read(await fetch(toRequest(url, request)))
  }
  const counter = () => {
    let runs = 0
    return Effect.sync(() => created(++runs))
  }
  const anyone = HttpTier.withIdempotency({ name: "shop", principal: null })

  it("fails loudly, and replays nothing, with authentication inside the guard", async () => {
    const guard = HttpTier.withIdempotency({ name: "shop", principal: User })
    const auth = Effect.provideServiceEffect(User, authenticate)
    const handler = counter()
    const router = HttpRouter.empty.pipe(
      HttpRouter.post("/charge", guard(auth(handler))),
      HttpRouter.post("/right", auth(guard(handler)))
    )
    const send = await serve(HttpServer.serve(router))
    expect([(await send()).status, (await send({ user: null })).status]).toEqual([500, 500])
    expect((await send({ path: "/right" })).text).toBe('{"run":1}')
  })

  it("replays nothing past authentication that it cannot see", async () => {
    const auth = Effect.provideServiceEffect(User, authenticate)
    const byHeader = HttpTier.withIdempotency({ name: "shop", principal: ({ headers }) => headers["x-tenant"] })
    const router = HttpRouter.empty.pipe(
      HttpRouter.post("/charge", anyone(auth(counter()))),
      HttpRouter.post("/tenant", byHeader(auth(counter())))
    )
    const send = await serve(HttpServer.serve(router))
    const statuses = []
    for (const user of ["alice", null, "mallory", "alice"]) statuses.push((await send({ user })).status)
    expect(statuses).toEqual([201, 422, 422, 201])
    const asTenant = (user) => send({ path: "/tenant", user, headers: { "x-tenant": "t" } })
    expect([(await asTenant("alice")).status, (await asTenant(null)).status]).toEqual([201, 422])
    expect([(await asTenant("mallory")).status, (await asTenant("alice")).replayed]).toEqual([422, true])
  })

  it("tells mounted routers apart by their full path", async () => {
    const inner = HttpRouter.empty.pipe(HttpRouter.post("/charge", counter()), HttpRouter.use(anyone))
    const send = await serve(
      HttpServer.serve(HttpRouter.empty.pipe(HttpRouter.mount("/a", inner), HttpRouter.mountApp("/b", inner)))
    )
    const statuses = []
    for (const path of ["/a/charge", "/b/charge", "/a/charge"]) statuses.push((await send({ path })).status)
    expect(statuses).toEqual([201, 422, 201])
  })

  it("wraps a whole router, whose mounted routes can still read the body", async () => {
    const echo = Effect.flatMap(HttpRouter.schemaJson(Schema.Struct({ body: Schema.Unknown })), HttpServerResponse.json)
    const router = HttpRouter.mount(HttpRouter.empty, "/a", HttpRouter.post(HttpRouter.empty, "/charge", echo))
    const send = await serve(HttpServer.serve(anyone(router)))
    expect((await send({ path: "/typo" })).status).toBe(404)
    expect((await send({ path: "/a/charge" })).text).toBe('{"body":{"amount":1}}')
    expect((await send({ path: "/a/charge" })).replayed).toBe(true)
  })

  it("guards the methods that it is given, on HttpLayerRouter too", async () => {
    const guard = HttpTier.withIdempotency({ name: "shop", principal: null, methods: ["delete"], required: true })
    const send = await serve(
      HttpLayerRouter.serve(HttpLayerRouter.add("*", "/charge", guard(counter())), {
        disableLogger: true,
        disableListenLog: true
      })
    )
    const texts = []
    for (const request of [{ key: null }, { method: "DELETE" }, { method: "DELETE" }])
      texts.push((await send(request)).text)
    expect(texts).toEqual(['{"run":1}', '{"run":2}', '{"run":2}'])
  })
})
