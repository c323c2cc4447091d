import {
  HttpApi,
  HttpApiBuilder,
  HttpApiClient,
  HttpApiEndpoint,
  HttpApiError,
  HttpApiGroup,
  HttpApiMiddleware,
  type HttpClient,
  HttpRouter,
  HttpServer,
  HttpServerResponse
} from "@effect/platform"
import { Context, Effect, type Layer, Schema } from "effect"
import type { PostgresStorage as Postgres, Storage } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as HttpTier from "effect-idempotency/http"
import * as PostgresStorage from "effect-idempotency/postgres"
import { expectTypeOf } from "vitest"

class User extends Context.Tag("User")<User, string>() {}
class Auth extends HttpApiMiddleware.Tag<Auth>()("Auth", { provides: User, failure: HttpApiError.Unauthorized }) {}
type Needs<L extends Layer.Layer.Any> = Layer.Layer.Context<L>

// An application can add options of its own.
interface ShopOptions extends HttpTier.GuardOptions<never, User> {
  readonly region: string
}
expectTypeOf<ShopOptions["name"]>().toEqualTypeOf<string | null>()

// The router: a wrong order leaves the user unprovided.
const routes = HttpRouter.post(HttpRouter.empty, "/", HttpServerResponse.empty())
const guard = HttpTier.withIdempotency({ name: "shop", principal: User })
const auth = Effect.provideService(User, "alice")
const rightOrder = routes.pipe(HttpRouter.use(guard), HttpRouter.use(auth), HttpServer.serve())
const wrongOrder = routes.pipe(HttpRouter.use(auth), HttpRouter.use(guard), HttpServer.serve())
expectTypeOf<Needs<typeof rightOrder>>().toEqualTypeOf<HttpServer.HttpServer | Storage.Storage>()
expectTypeOf<Needs<typeof wrongOrder>>().toEqualTypeOf<HttpServer.HttpServer | Storage.Storage | User>()

expectTypeOf(
  HttpRouter.use(
    routes,
    HttpTier.withIdempotency({
      name: "shop",
      principal: () => Effect.fail("no" as const),
      transaction: PostgresStorage.transaction
    })
  )
).toEqualTypeOf<HttpRouter.HttpRouter<"no", Storage.Storage | Postgres>>()
expectTypeOf(
  routes.pipe(HttpRouter.use(HttpTier.withIdempotency({ name: "shop", principal: (request) => request.url })))
).toEqualTypeOf<HttpRouter.HttpRouter<never, Storage.Storage>>()

// @ts-expect-error: principal is required
HttpTier.withIdempotency({ name: "shop" })
// @ts-expect-error: name is required
HttpTier.withIdempotency({ principal: null })
HttpTier.withIdempotency({ name: null, principal: null, authenticatedOutside: true })
// @ts-expect-error: a header may be missing
HttpTier.withIdempotency({ name: "shop", principal: (request) => request.headers["x-user"] })
// @ts-expect-error: a bare number is not a duration
HttpTier.withIdempotency({ name: "shop", principal: null, retention: 300 })

// HttpApi: a group needs guardHandlers, and its principal needs the middleware.
const pay = HttpApiEndpoint.post("pay", "/").setPayload(Schema.Number).addSuccess(Schema.String)
const api = HttpApi.make("api")
  .add(HttpApiGroup.make("replayed").add(pay.pipe(HttpTier.idempotent())).middleware(Auth))
  .add(HttpApiGroup.make("open").add(pay.pipe(HttpTier.idempotent())))
  .add(HttpApiGroup.make("command").add(pay.pipe(HttpTier.acceptsKey())).middleware(Auth))
const ok = () => Effect.succeed("ok")
const byUser = HttpTier.guardHandlers(api, { name: "shop", principal: User })

// @ts-expect-error: name is required
HttpTier.guardHandlers(api, { principal: User })

const guarded = HttpApiBuilder.group(api, "replayed", (handlers) => handlers.handle("pay", ok).pipe(byUser))
const forgotten = HttpApiBuilder.group(api, "replayed", (handlers) => handlers.handle("pay", ok))
const unauthenticated = HttpApiBuilder.group(api, "open", (handlers) => handlers.handle("pay", ok).pipe(byUser))
const generated = HttpApiBuilder.group(api, "replayed", (handlers) =>
  Effect.gen(function* () {
    const principal = () => Effect.fail(new HttpApiError.Unauthorized())
    return yield* handlers.handle("pay", ok).pipe(HttpTier.guardHandlers(api, { name: "shop", principal }))
  })
)
expectTypeOf<Needs<typeof guarded>>().toEqualTypeOf<Auth | Storage.Storage>()
expectTypeOf<Needs<typeof generated>>().toEqualTypeOf<Auth | Storage.Storage>()
expectTypeOf<Needs<typeof forgotten>>().toEqualTypeOf<Auth | HttpTier.NeedsGuardHandlers>()
expectTypeOf<Needs<typeof unauthenticated>>().toEqualTypeOf<User | Storage.Storage>()

const undeclared = HttpTier.guardHandlers(api, { name: "shop", principal: Effect.fail("no" as const) })
// @ts-expect-error: the API does not declare the principal's error
HttpApiBuilder.group(api, "replayed", (handlers) => undeclared(handlers.handle("pay", ok)))
// @ts-expect-error: an endpoint has no handler
HttpApiBuilder.group(api, "replayed", (handlers) => handlers.pipe(byUser))

// A guarded command in a handler takes one line, and does not compile without it.
const charge = CommandTier.withIdempotency((cents: number) => Effect.succeed(`${cents}`), {
  name: "charge",
  principal: User,
  key: HttpTier.requestKey,
  success: Schema.String
})
const commands = HttpApiBuilder.group(api, "command", (handlers) =>
  handlers.handle("pay", ({ payload }) => HttpTier.orProblem(charge(payload)))
)
expectTypeOf<Needs<typeof commands>>().toEqualTypeOf<Auth | Storage.Storage>()
// @ts-expect-error: the guard's errors are not declared
HttpApiBuilder.group(api, "command", (handlers) => handlers.handle("pay", ({ payload }) => charge(payload)))

// The derived client needs nothing new, and can catch a problem.
const called = Effect.flatMap(HttpApiClient.make(api, { transformClient: HttpTier.withRetries() }), (client) =>
  Effect.catchTag(client.replayed.pay({ payload: 1 }), "IdempotencyProblem", ({ reason }) => Effect.succeed(reason))
)
expectTypeOf<Effect.Effect.Context<typeof called>>().toEqualTypeOf<HttpClient.HttpClient>()
