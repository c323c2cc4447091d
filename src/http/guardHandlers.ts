import type * as HttpApi from "@effect/platform/HttpApi"
import * as HttpApiBuilder from "@effect/platform/HttpApiBuilder"
import type * as HttpApiEndpoint from "@effect/platform/HttpApiEndpoint"
import type * as HttpApiGroup from "@effect/platform/HttpApiGroup"
import type { HttpApiMiddleware } from "@effect/platform/HttpApiMiddleware"
import * as HttpApiSchema from "@effect/platform/HttpApiSchema"
import type * as HttpRouter from "@effect/platform/HttpRouter"
import type * as Multipart from "@effect/platform/Multipart"
import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import type { Requirements, TransactionChoice } from "../guard/Options.js"
import { KeyRequired, NeedsGuardHandlers } from "./endpoint.js"
import type { App } from "./FirstRun.js"
import { guardRequest } from "./guardRequest.js"
import { type GuardOptions, toSettings } from "./Options.js"

type Endpoint = HttpApiEndpoint.HttpApiEndpoint.AnyWithProps
type AnyHandlers = HttpApiBuilder.Handlers<unknown, unknown, unknown>
type Item = HttpApiBuilder.Handlers.Item<unknown, unknown>

/** What `guardHandlers` returns: a step for a group's handlers, once every endpoint has one. */
export type GuardHandlers<PE, PR, Needs> = <E, Provides, R, Left extends HttpApiEndpoint.HttpApiEndpoint.Any>(
  handlers: HttpApiBuilder.Handlers<E, Provides, R, Left> &
    ([PE] extends [NoInfer<E>] ? unknown : "principal fails with an error that neither the API nor the group declares")
) => Effect.Effect<
  HttpApiBuilder.Handlers<
    E,
    Provides,
    Exclude<R, NeedsGuardHandlers> | Exclude<PR, Provides | HttpRouter.HttpRouter.Provided> | Needs,
    Left
  >,
  never,
  Scope.Scope
>

const copy = <A extends object>(self: A, changes: Partial<A>): A =>
  Object.assign(Object.create(Object.getPrototypeOf(self)), self, changes)

/**
 * Guards a group's `idempotent` endpoints. The guard sits inside all of the API's middleware, whatever their order, so
 * a replay never skips authentication, and `principal` sees what the API's and the group's middleware provide.
 *
 * @example
 * HttpApiBuilder.group(api, "payments", (handlers) =>
 *   handlers.handle("pay", pay).pipe(HttpTier.guardHandlers(api, { name: "shop", principal: CurrentUser }))
 * )
 */
export const guardHandlers = <
  Id extends string,
  Groups extends HttpApiGroup.HttpApiGroup.Any,
  ApiError,
  ApiR,
  PE = never,
  PR = never,
  T extends TransactionChoice = never
>(
  api: HttpApi.HttpApi<Id, Groups, ApiError, ApiR>,
  options: GuardOptions<PE, PR, T>
): GuardHandlers<
  PE,
  PR,
  | Requirements<T>
  | HttpApiMiddleware.Without<ApiR>
  | HttpApiMiddleware.Without<HttpApiGroup.HttpApiGroup.ErrorContext<Groups>>
> => {
  const settings = toSettings(options)
  const guardAll = Effect.fnUntraced(function* (handlers: AnyHandlers) {
    if (!Chunk.some(handlers.handlers, isDeclared)) {
      return yield* Effect.dieMessage(
        `guardHandlers has nothing to guard in the group "${handlers.group.identifier}". Pipe an endpoint through HttpTier.idempotent()`
      )
    }
    const encodeErrors = yield* HttpApiBuilder.buildMiddleware(copy(api, { middlewares: new Set() }))
    const guardOne = Effect.fnUntraced(function* (item: Item) {
      const endpoint = item.endpoint as Endpoint
      const guarded = guardRequest(
        {
          app: yield* bareRoute(handlers, item),
          respond: (cause) => encodeErrors(Effect.failCause(cause)),
          required: Context.unsafeGet(endpoint.annotations, KeyRequired),
          maxBodySize: multipartLimits(endpoint)?.maxTotalSize
        },
        settings
      )
      // What is left for the platform is to run the middleware, and then us.
      const shell = copy(endpoint, {
        middlewares: new Set([...endpoint.middlewares].filter((tag) => tag.key !== NeedsGuardHandlers.key)),
        pathSchema: Option.none(),
        urlParamsSchema: Option.none(),
        payloadSchema: Option.none(),
        headersSchema: Option.none()
      })
      return { ...item, endpoint: shell, handler: () => guarded } as Item
    })
    const items = yield* Effect.forEach(handlers.handlers, (item) =>
      isDeclared(item) ? guardOne(item) : Effect.succeed(item)
    )
    return copy(handlers, { handlers: Chunk.fromIterable(items) })
  })
  return guardAll as never
}

const isDeclared = (item: Item): boolean =>
  [...(item.endpoint as Endpoint).middlewares].some((tag) => tag.key === NeedsGuardHandlers.key)

const multipartLimits = ({ payloadSchema }: Endpoint): Multipart.withLimits.Options | undefined => {
  const ast = Option.getOrUndefined(payloadSchema)?.ast
  return ast && (HttpApiSchema.getMultipart(ast) ?? HttpApiSchema.getMultipartStream(ast))
}

/** The platform's own route for a handler (decode, run, encode), built on a router of its own and without middleware. */
const bareRoute = Effect.fnUntraced(function* (handlers: AnyHandlers, item: Item) {
  const middlewares = new Set<never>()
  const api = { groups: { only: { middlewares } } }
  const only = copy(handlers, {
    handlers: Chunk.of({ ...item, endpoint: copy(item.endpoint as Endpoint, { middlewares }) })
  })
  const group = HttpApiBuilder.group(api as never, "only" as never, () => only as never) as Layer.Layer<never>
  const built = yield* Layer.buildWithMemoMap(
    Layer.merge(group, HttpApiBuilder.Router.Live),
    yield* Layer.makeMemoMap,
    yield* Effect.scope
  )
  const { routes } = yield* Context.get(built, HttpApiBuilder.Router).router
  return Chunk.unsafeHead(routes).handler as App
})
