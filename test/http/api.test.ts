import {
  FetchHttpClient,
  HttpApi,
  HttpApiBuilder,
  HttpApiClient,
  HttpApiEndpoint,
  HttpApiError,
  HttpApiGroup,
  HttpApiMiddleware,
  HttpApiSchema,
  HttpLayerRouter,
  HttpServerRequest,
  Multipart,
  OpenApi
} from "@effect/platform"
import { Effect, Layer, Option, Schema } from "effect"
import { KeyReused } from "effect-idempotency"
import * as HttpTier from "effect-idempotency/http"
import * as MemoryStorage from "effect-idempotency/memory"
import { expect, it } from "vitest"
import { Auth, authenticate, Declined, listen, read, toRequest, Unauthorized, User } from "./harness.js"

const Receipt = Schema.Struct({ run: Schema.Number, at: Schema.Date, order: Schema.Number })
const pay = HttpApiEndpoint.post("pay")`/orders/${HttpApiSchema.param("order", Schema.NumberFromString)}`
  .setPayload(Schema.Struct({ amount: Schema.Number }))
  .setHeaders(Schema.Struct({ "idempotency-key": Schema.String, authorization: Schema.String }))
  .addSuccess(Receipt, { status: 201 })
  .annotate(OpenApi.Transform, (operation) => ({ ...operation, "x-own": true }))
  .pipe(HttpTier.idempotent({ required: true }))
const upload = HttpApiEndpoint.post("upload", "/upload")
  .setPayload(HttpApiSchema.Multipart(Schema.Struct({ file: Multipart.SingleFileSchema })))
  .addSuccess(HttpApiSchema.Text())
  .pipe(HttpTier.idempotent())
const plain = HttpApiEndpoint.post("plain", "/plain").addSuccess(Schema.Number).pipe(HttpTier.acceptsKey())
const api = HttpApi.make("shop")
  .add(HttpApiGroup.make("orders").add(pay).add(upload).add(plain).middleware(Auth))
  .addError(Declined)
  .prefix("/v1")

const live = (guard = HttpTier.guardHandlers(api, { name: "shop", principal: User })) => {
  let run = 0
  return HttpApiBuilder.group(api, "orders", (handlers) =>
    handlers
      .handle("pay", ({ path, payload }) =>
        payload.amount > 100 ? new Declined({ run: ++run }) : Effect.succeed({ run: ++run, at: new Date(), ...path })
      )
      .handle("upload", ({ payload }) => Effect.succeed(`${payload.file.name} ${++run}`))
      .handle("plain", () => Effect.succeed(++run))
      .pipe(guard)
  ).pipe(Layer.provide([Layer.succeed(Auth, authenticate), MemoryStorage.layer()]))
}
const served = (described, group) =>
  listen(HttpApiBuilder.serve().pipe(Layer.provide(HttpApiBuilder.api(described)), Layer.provide(group)))

it("gives the derived client typed results, declared errors and problems", async () => {
  const { url } = await served(api, live())
  await Effect.gen(function* () {
    const client = yield* HttpApiClient.make(api, { baseUrl: url })
    const send = (key: string, amount: number) =>
      client.orders.pay({
        path: { order: 7 },
        payload: { amount },
        headers: { "idempotency-key": key, authorization: "user=alice" }
      })
    const receipt = yield* send("a", 1)
    expect(receipt).toEqual({ run: 1, order: 7, at: expect.any(Date) })
    expect(yield* send("a", 1)).toEqual(receipt)
    for (let sent = 0; sent < 2; sent++) expect(yield* Effect.flip(send("b", 101))).toEqual(new Declined({ run: 2 }))
    const reused = yield* Effect.flip(send("a", 2))
    expect(reused).toBeInstanceOf(HttpTier.Problem)
    expect([reused.reason, reused.status]).toEqual(["key-reused", 422])
    expect(yield* Effect.flip(send("a,b", 1))).toMatchObject({ _tag: "IdempotencyProblem", reason: "invalid-key" })
  }).pipe(Effect.provide(FetchHttpClient.layer), Effect.runPromise)
})

it("lets the derived client give its own key to an endpoint that declares no headers", async () => {
  const send = HttpApiEndpoint.post("send", "/send").setPayload(Schema.Number).addSuccess(Schema.Number)
  const bare = HttpApi.make("bare").add(
    HttpApiGroup.make("all").add(send.pipe(HttpTier.idempotent({ required: true })))
  )
  let run = 0
  const group = HttpApiBuilder.group(bare, "all", (handlers) =>
    handlers
      .handle("send", () => Effect.succeed(++run))
      .pipe(HttpTier.guardHandlers(bare, { name: "shop", principal: Effect.succeed("ann") }))
  )
  const { url } = await served(bare, Layer.provide(group, MemoryStorage.layer()))
  await Effect.gen(function* () {
    const client = yield* HttpApiClient.make(bare, { baseUrl: url, transformClient: HttpTier.withRetries() })
    const keyed = (payload: number) => client.all.send({ payload }).pipe(HttpTier.withKey("k1"))
    expect(yield* Effect.all([keyed(5), keyed(5), client.all.send({ payload: 5 })])).toEqual([1, 1, 2])
    const { detail } = yield* Effect.flip(keyed(6))
    expect(detail).toMatch(/^This key was first sent with another body, .* credentials may have\.$/)
  }).pipe(Effect.provide(FetchHttpClient.layer), Effect.runPromise)
})

it.each([
  ["HttpApiBuilder", () => served(api, live())],
  [
    "HttpLayerRouter",
    () =>
      listen(
        HttpLayerRouter.serve(Layer.provide(HttpLayerRouter.addHttpApi(api), live()), {
          disableLogger: true,
          disableListenLog: true
        })
      )
  ]
])("replays uploads and decode errors, and only on idempotent endpoints, with %s", async (_, serve) => {
  const { url } = await serve()
  const twice = async (request) => [
    await read(await fetch(toRequest(url, request))),
    await read(await fetch(toRequest(url, request)))
  ]
  const body = new FormData()
  body.set("file", new Blob(["pixels"]), "a.png")
  expect(await twice({ path: "/v1/upload", body })).toMatchObject([
    { text: "a.png 1" },
    { text: "a.png 1", replayed: true }
  ])
  const withCookie = await fetch(toRequest(url, { path: "/v1/upload", key: "c", body, headers: { cookie: "sid=1" } }))
  const retry = await read(await fetch(toRequest(url, { path: "/v1/upload", key: "c", body })))
  expect(retry).toMatchObject({ text: await withCookie.text(), replayed: true })
  expect(await twice({ path: "/v1/plain" })).toMatchObject([{ text: "3" }, { text: "4" }])
  const [first, again] = await twice({ path: "/v1/orders/7", key: "bad", body: "{}" })
  expect(first).toMatchObject({ status: 400, text: expect.stringContaining("HttpApiDecodeError") })
  expect(again).toMatchObject({ status: 400, text: first.text, replayed: true })
})

it("takes an upload's limit from its endpoint, in place of MaxBodySize", async () => {
  const payload = HttpApiSchema.Multipart(Schema.Struct({ a: Schema.String }), { maxTotalSize: Option.some(2000) })
  const described = apiOf(declared.setPayload(payload))
  const group = HttpApiBuilder.group(described, "g", (handlers) =>
    handlers
      .handle("charge", () => Effect.void)
      .pipe(HttpTier.guardHandlers(described, { name: "shop", principal: null }))
  )
  const small = Layer.succeed(HttpServerRequest.MaxBodySize, Option.some(100n))
  const { url } = await served(described, Layer.provide(group, [MemoryStorage.layer(), small]))
  const statuses = []
  for (const length of [3000, 1000]) {
    const body = new FormData()
    body.set("a", "x".repeat(length))
    statuses.push((await fetch(toRequest(url, { body }))).status)
  }
  expect(statuses).toEqual([413, 204])
})

it("does not store an inner guard's error that the API declares as its own", async () => {
  const described = apiOf(declared.addError(KeyReused, { status: 422 }))
  const ends = [new KeyReused({ key: "inner" }), Effect.void]
  const group = HttpApiBuilder.group(described, "g", (handlers) =>
    handlers
      .handle("charge", () => ends.shift())
      .pipe(HttpTier.guardHandlers(described, { name: "shop", principal: null }))
  )
  const { url } = await served(described, Layer.provide(group, MemoryStorage.layer()))
  expect([(await fetch(toRequest(url))).status, (await fetch(toRequest(url))).status]).toEqual([422, 204])
})

class Check extends HttpApiMiddleware.Tag<Check>()("Check", { failure: Unauthorized }) {}
const endpoint = HttpApiEndpoint.post("charge", "/charge")
const declared = endpoint.pipe(HttpTier.idempotent())
const apiOf = (only, change = (group) => group) => HttpApi.make("a").add(change(HttpApiGroup.make("g").add(only)))

it.each([
  ["the endpoint, before", apiOf(endpoint.middleware(Check).pipe(HttpTier.idempotent()))],
  ["the endpoint, after", apiOf(declared.middleware(Check))],
  ["the group", apiOf(declared, (group) => group.middleware(Check))],
  ["the API", apiOf(declared).middleware(Check)]
])("runs authentication on %s once for each request, a replay too", async (_, described) => {
  let checks = 0
  const guard = HttpTier.guardHandlers(described, { name: "shop", principal: null })
  const group = HttpApiBuilder.group(described, "g", (handlers) => guard(handlers.handle("charge", () => Effect.void)))
  const check = Effect.zipRight(
    Effect.tap(HttpServerRequest.HttpServerRequest, () => checks++),
    authenticate
  )
  const { url } = await served(
    described,
    Layer.provideMerge(group, Layer.merge(Layer.succeed(Check, check), MemoryStorage.layer()))
  )
  const answers = []
  for (const user of ["alice", null, "alice"]) answers.push(await read(await fetch(toRequest(url, { user }))))
  expect(answers).toMatchObject([{ status: 204 }, { status: 401, replayed: false }, { status: 204, replayed: true }])
  expect(checks).toBe(3)
})

it("keeps an API's own errors apart from problems of the same status", async () => {
  const described = apiOf(declared.addError(HttpApiError.Conflict).addError(Schema.String, { status: 422 }))
  const errors = [new HttpApiError.Conflict(), "too much"]
  const group = HttpApiBuilder.group(described, "g", (handlers) =>
    handlers
      .handle("charge", () => Effect.fail(errors.shift()))
      .pipe(HttpTier.guardHandlers(described, { name: "shop", principal: null }))
  )
  const { url } = await served(described, Layer.provide(group, MemoryStorage.layer()))
  await Effect.gen(function* () {
    const transformClient = HttpTier.withRetries({ attempts: 1 })
    const client = yield* HttpApiClient.make(described, { baseUrl: url, transformClient })
    expect(yield* Effect.flip(client.g.charge())).toBeInstanceOf(HttpApiError.Conflict)
    expect(yield* Effect.flip(client.g.charge())).toBe("too much")
  }).pipe(Effect.provide(FetchHttpClient.layer), Effect.runPromise)
})

it("does not start with only one of idempotent and guardHandlers", async () => {
  await expect(
    served(
      api,
      live((handlers) => handlers)
    )
  ).rejects.toThrow("HttpTier.guardHandlers")
  const bare = apiOf(endpoint)
  const group = HttpApiBuilder.group(bare, "g", (handlers) =>
    handlers.handle("charge", () => Effect.void).pipe(HttpTier.guardHandlers(bare, { name: "shop", principal: null }))
  )
  await expect(served(bare, group)).rejects.toThrow('nothing to guard in the group "g"')
})

it("puts the header and the problems in the OpenAPI document", () => {
  const { components, paths } = OpenApi.fromApi(api)
  const { parameters, responses, ...operation } = paths["/v1/orders/{order}"].post
  expect(operation["x-own"]).toBe(true)
  expect(parameters.filter(({ name }) => /key/i.test(name))).toMatchObject([
    { name: "Idempotency-Key", in: "header", required: true, schema: { type: "string", maxLength: 255 } }
  ])
  for (const status of [400, 409, 410, 413, 422, 500, 503]) {
    expect(JSON.stringify(responses[status].content["application/problem+json"])).toContain(
      `/IdempotencyProblem${status}`
    )
    expect(components.schemas[`IdempotencyProblem${status}`].required).toEqual(["type", "title", "status", "detail"])
  }
  expect(responses[409].headers).toHaveProperty("Retry-After")
  expect(responses[201].headers).toHaveProperty("Idempotent-Replayed")
  const keyOnly = paths["/v1/plain"].post
  expect(keyOnly.parameters).toMatchObject([{ name: "Idempotency-Key", required: false }])
  expect(keyOnly.responses[200].headers).toBeUndefined()
})
