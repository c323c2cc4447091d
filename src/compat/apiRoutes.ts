// `HttpApi` has no middleware that wraps a handler. So this takes a group's handlers apart, and builds their routes itself.
import type * as HttpApi from "@effect/platform/HttpApi"
import * as HttpApiBuilder from "@effect/platform/HttpApiBuilder"
import type { HttpApiEndpoint } from "@effect/platform/HttpApiEndpoint"
import type * as Cause from "effect/Cause"
import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import type { App } from "./preResponse.js"

export type AnyHandlers = HttpApiBuilder.Handlers<unknown, unknown, unknown>
type Item = HttpApiBuilder.Handlers.Item<unknown, unknown>
type Endpoint = HttpApiEndpoint.AnyWithProps
type Tag = { readonly key: string }

const copy = <A extends object>(self: A, changes: Partial<A>): A =>
  Object.assign(Object.create(Object.getPrototypeOf(self)), self, changes)

export const hasMiddleware = (item: Item, tag: Tag): boolean =>
  [...(item.endpoint as Endpoint).middlewares].some(({ key }) => key === tag.key)

/** Gives the response to an error that the API declares, without running the API's middleware. */
export const errorEncoder = (api: HttpApi.HttpApi.Any): Effect.Effect<(cause: Cause.Cause<unknown>) => App> =>
  Effect.map(
    HttpApiBuilder.buildMiddleware(copy(api as HttpApi.HttpApi.AnyWithProps, { middlewares: new Set() })),
    (encode) => (cause) => encode(Effect.failCause(cause))
  )

/** Where an endpoint has the middleware `marker`, wraps its route (decode, run, encode) inside all its other middleware. */
export const wrapRoutes = (
  handlers: AnyHandlers,
  marker: Tag,
  wrap: (route: App, endpoint: Endpoint) => App
): Effect.Effect<AnyHandlers, never, Scope.Scope> => {
  const wrapOne = Effect.fnUntraced(function* (item: Item) {
    if (!hasMiddleware(item, marker)) return item
    const endpoint = item.endpoint as Endpoint
    const wrapped = wrap(yield* bareRoute(handlers, item), endpoint)
    const middlewares = new Set([...endpoint.middlewares].filter(({ key }) => key !== marker.key))
    // Without Schemas, the platform decodes nothing. It only runs the middleware, and then the wrapped route.
    const none = Option.none()
    const schemas = { pathSchema: none, urlParamsSchema: none, payloadSchema: none, headersSchema: none }
    return { ...item, endpoint: copy(endpoint, { middlewares, ...schemas }), handler: () => wrapped } as Item
  })
  const items = Effect.forEach(handlers.handlers, wrapOne)
  return Effect.map(items, (all) => copy(handlers, { handlers: Chunk.fromIterable(all) }))
}

/** The platform's own route for a handler, built on a router of its own and without middleware. */
const bareRoute = Effect.fnUntraced(function* (handlers: AnyHandlers, item: Item) {
  const middlewares = new Set<never>()
  const api = { groups: { only: { middlewares } } }
  const endpoint = copy(item.endpoint as Endpoint, { middlewares })
  const only = copy(handlers, { handlers: Chunk.of({ ...item, endpoint }) })
  const group = HttpApiBuilder.group(api as never, "only" as never, () => only as never) as Layer.Layer<never>
  const layer = Layer.merge(group, HttpApiBuilder.Router.Live)
  const built = yield* Layer.buildWithMemoMap(layer, yield* Layer.makeMemoMap, yield* Effect.scope)
  const { routes } = yield* Context.get(built, HttpApiBuilder.Router).router
  return Chunk.unsafeHead(routes).handler as App
})
