import {
  HttpApi,
  HttpApiBuilder,
  HttpApiEndpoint,
  HttpApiGroup,
  HttpApiMiddleware,
  HttpApiSchema,
  HttpApp,
  HttpRouter,
  HttpServer,
  HttpServerRequest,
  HttpServerRespondable,
  HttpServerResponse
} from "@effect/platform"
import { NodeHttpServer } from "@effect/platform-node"
import { Context, Effect, Exit, Layer, Logger, ManagedRuntime, Schema, Scope, Stream } from "effect"
import { Storage } from "effect-idempotency"
import * as HttpTier from "effect-idempotency/http"
import { createServer } from "node:http"
import { onTestFinished, vi } from "vitest"
import { storages } from "../support/storages.js"

export class User extends Context.Tag("User")<User, string>() {}

export class Declined extends Schema.TaggedError<Declined>()(
  "Declined",
  { run: Schema.Number },
  HttpApiSchema.annotations({ status: 402 })
) {
  [HttpServerRespondable.symbol]() {
    return HttpServerResponse.json({ run: this.run, _tag: this._tag }, { status: 402 })
  }
}

export class Unauthorized extends HttpApiSchema.EmptyError<Unauthorized>()({ tag: "Unauthorized", status: 401 }) {
  [HttpServerRespondable.symbol]() {
    return HttpServerResponse.empty({ status: 401 })
  }
}

export const authenticate = Effect.flatMap(HttpServerRequest.HttpServerRequest, ({ headers }) =>
  headers.authorization?.startsWith("user=") ? Effect.succeed(headers.authorization.slice(5)) : new Unauthorized()
)

export class Auth extends HttpApiMiddleware.Tag<Auth>()("Auth", { provides: User, failure: Unauthorized }) {}

export const forms = ["router", "api"] as const
export const memory = storages[0]!

/** Both forms over sockets on every storage, and through `toWebHandler`. */
export const setups = forms.flatMap((form) => [
  ...storages.map((storage) => ({ form, storage, web: false, name: `${form}, sockets, ${storage.name}` })),
  { form, storage: memory, web: true, name: `${form}, web handler, memory` }
])
export const inMemory = setups.filter(({ storage }) => storage === memory)

export const created = (run: number) => HttpServerResponse.unsafeJson({ run }, { status: 201 })

const routerApp = (handler, { auth, tier, ...options }, outer) =>
  HttpRouter.empty.pipe(
    HttpRouter.all("/charge", handler),
    HttpRouter.post("/refund", handler),
    HttpRouter.use(tier.withIdempotency(options)),
    HttpRouter.use(Effect.provideServiceEffect(User, auth)),
    outer
  )

const apiLayer = (handler, { auth, required, tier, ...options }, outer) => {
  const group = HttpApiGroup.make("payments")
    .add(HttpApiEndpoint.post("charge", "/charge").pipe(tier.idempotent({ required })))
    .add(HttpApiEndpoint.patch("amend", "/charge").pipe(tier.idempotent({ required })))
    .add(HttpApiEndpoint.post("refund", "/refund").pipe(tier.idempotent({ required })))
    .add(HttpApiEndpoint.put("replace", "/charge"))
    .addError(Declined)
    .middleware(Auth)
  const api = HttpApi.make("test").add(group)
  const live = HttpApiBuilder.group(api, "payments", (handlers) =>
    Object.keys(group.endpoints)
      .reduce((all, name) => all.handle(name, () => handler), handlers)
      .pipe(tier.guardHandlers(api, options))
  )
  return Layer.merge(HttpApiBuilder.api(api), HttpApiBuilder.middleware(outer)).pipe(
    Layer.provide(live),
    Layer.provide(Layer.succeed(Auth, auth))
  )
}

export const freshStore = async (storage = memory) => {
  const scope = Effect.runSync(Scope.make())
  onTestFinished(() => Effect.runPromise(Scope.close(scope, Exit.void)))
  return Effect.runPromise(Scope.extend(storage.fresh, scope))
}

/** Serves a Layer that needs an `HttpServer` on loopback, until the test ends. */
export const listen = async (layer) => {
  const server = createServer()
  const runtime = ManagedRuntime.make(
    Layer.provide(
      layer,
      NodeHttpServer.layer(() => server, { host: "127.0.0.1", port: 0 })
    )
  )
  const stop = () => {
    server.closeAllConnections()
    return runtime.dispose()
  }
  onTestFinished(stop)
  await runtime.runtime()
  const { port } = server.address()
  return { port, url: `http://127.0.0.1:${port}`, stop, server }
}

/** A request from alice with key "k" and a JSON body, unless told otherwise. `null` leaves a header out. */
export const toRequest = (url: string, given = {}) => {
  const { path = "/charge", key = "k", user = "alice", body = '{"amount":1}', headers, ...init } = given
  const type = "type" in given ? given.type : typeof body === "string" ? "application/json" : null
  const all = { "idempotency-key": key, authorization: user === null ? null : `user=${user}`, "content-type": type }
  const sent = Object.entries({ ...all, ...headers }).filter(([, value]) => value !== null)
  return new Request(url + path, { method: "POST", body, headers: sent, duplex: "half", redirect: "manual", ...init })
}

export const read = async (response: Response) => {
  const bytes = Buffer.from(await response.arrayBuffer())
  const headers = Object.fromEntries(response.headers)
  const text = bytes.toString()
  const problem = headers["content-type"] === "application/problem+json" ? JSON.parse(text) : undefined
  const replayed = headers["idempotent-replayed"] === "true"
  return { status: response.status, headers, bytes, text, replayed, problem, reason: problem?.type.split(":").pop() }
}

/** A guarded, authenticated server. `handler` is told which run it is. */
export const start = async ({ form, storage = memory, web = false }, handler = created, extras = {}) => {
  const { outer = (app) => app, layer, ...given } = extras
  const options = { name: "shop", principal: User, auth: authenticate, tier: HttpTier, ...given }
  const logs: Array<string> = []
  const logger = Logger.replace(
    Logger.defaultLogger,
    Logger.map(Logger.logfmtLogger, (line) => void logs.push(line))
  )
  const store = ManagedRuntime.make(layer ?? (await freshStore(storage))())
  onTestFinished(() => store.dispose())
  const services = Layer.merge(Layer.succeedContext((await store.runtime()).context), logger)
  let runs = 0
  const counted = Effect.suspend(() => handler(++runs))

  const serve = async () => {
    if (!web) {
      const served =
        form === "router"
          ? HttpServer.serve(routerApp(counted, options, outer))
          : Layer.provide(HttpApiBuilder.serve(), apiLayer(counted, options, outer))
      return { ...(await listen(Layer.provide(served, services))), call: fetch }
    }
    const all = Layer.merge(services, NodeHttpServer.layerContext)
    const { dispose, handler: call } =
      form === "router"
        ? HttpApp.toWebHandlerLayer(routerApp(counted, options, outer), all)
        : HttpApiBuilder.toWebHandler(Layer.provideMerge(apiLayer(counted, options, outer), all))
    onTestFinished(dispose)
    return { url: "http://127.0.0.1", call }
  }
  const served = await serve()
  const open = (request?) => served.call(toRequest(served.url, request))
  const send = async (request?) => read(await open(request))
  return {
    ...served,
    store,
    logs,
    open,
    send,
    runs: () => runs,
    records: async () => Array.from(await store.runPromise(Stream.runCollect(Storage.list())), ({ key }) => key),
    /** The first answer that is not "in flight". */
    settled: (request?) =>
      vi.waitUntil(async () => {
        const response = await send(request)
        return response.status !== 409 && response
      }, patient)
  }
}

export const patient = { timeout: 60_000, interval: 20 }

/** A place where a handler stops until the test lets it on. */
export const gate = () => {
  const entered = Effect.unsafeMakeLatch()
  const opened = Effect.unsafeMakeLatch()
  onTestFinished(() => opened.unsafeOpen())
  return {
    pass: Effect.zipRight(entered.open, opened.await),
    reached: Effect.runPromise(entered.await),
    open: () => opened.unsafeOpen()
  }
}
