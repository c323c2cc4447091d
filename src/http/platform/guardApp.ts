// The protocol's adapter for `@effect/platform`. The router's form and `HttpApi`'s are both this, with another `Route`.
import type { SizeInput } from "@effect/platform/FileSystem"
import { RouteContext } from "@effect/platform/HttpRouter"
import { HttpServerRequest, MaxBodySize } from "@effect/platform/HttpServerRequest"
import type * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import { andThen } from "../../compat/andThen.js"
import { bodyOf, keepBody } from "../../compat/keepBody.js"
import { type App, InnerHandlers, withOuterHandlers, withoutSending } from "../../compat/preResponse.js"
import { traceServices } from "../../compat/servicesRead.js"
import { currentCall } from "../../guard/Call.js"
import type { TransactionChoice } from "../../guard/Options.js"
import type { AppEffect, Caller, Exchange } from "../Exchange.js"
import type { ServerOptions, Settings } from "../Options.js"
import { guardRequest } from "../protocol.js"
import { fromPlain, type OwnResponse, toPlain, withPlainBody } from "./responses.js"

/** Names the authenticated caller, from the request or from a service that authentication provides. */
export type Principal<E, R> =
  | ((request: HttpServerRequest) => string | Effect.Effect<string, E, R>)
  | Effect.Effect<string, E, R>

/** The options that both server forms take. */
export type GuardOptions<E = never, R = never, T extends TransactionChoice = never> = ServerOptions<Principal<E, R>, T>

interface Route {
  readonly app: App
  readonly principal: Principal<unknown, unknown> | null
  /** The response that a failure stands for. It fails for one that is left to the middleware outside. */
  readonly respond: (cause: Cause.Cause<unknown>) => App
  /** An endpoint's own limit, which takes the place of `MaxBodySize`. */
  readonly maxBodySize?: Option.Option<SizeInput> | undefined
}

export const guardApp = (route: Route, settings: Settings): App =>
  Effect.withFiberRuntime((fiber): App => {
    const context = fiber.currentContext
    const request = Context.unsafeGet(context, HttpServerRequest)
    // Outside every route, the guard may be a server's middleware. It cannot tell, so it acts as if it were.
    const isInRoute = Option.isSome(Context.getOption(context, RouteContext))
    // Pre-response handlers that the app adds are part of its response, so they run before it is stored.
    const handlers = new InnerHandlers()
    const maxBodySize = route.maxBodySize ?? Context.get(context, MaxBodySize)
    const { headers, method, originalUrl: url } = request
    const exchange: Exchange = {
      request: { method, url, headers, body: () => bodyOf(request) },
      maxBodyBytes: Option.isSome(maxBodySize) ? Number(maxBodySize.value) : undefined,
      caller: () => callerOf(route.principal, context),
      keepBody: (body) => keepBody(request, body),
      run: () => {
        const app = isInRoute ? route.app : withoutSending(route.app, request, settings.releaseOn)
        return andThen(handlers.collect(app), toPlain)
      },
      respond: (cause) => andThen(route.respond(cause), toPlain),
      finish: ({ original }: OwnResponse) =>
        andThen(handlers.apply(request, original), (response) => andThen(withPlainBody(response), toPlain))
    }
    const answer = guardRequest(exchange, settings)
    if (answer === undefined) return route.app
    const response = andThen(answer, (plain) => Exit.succeed(fromPlain(plain)))
    // Inside another guard, the outer handlers must wait until that one has stored its response.
    return isInRoute || fiber.getFiberRef(currentCall) !== undefined ? response : withOuterHandlers(response, request)
  })

/** The caller counts as authenticated if `principal` read it from a service that middleware provided. */
const callerOf = (principal: Route["principal"], context: Context.Context<never>): AppEffect<Caller> => {
  // Before functions, because a Context.Tag is also a class.
  if (Effect.isEffect(principal)) return traceServices(principal, context, toCaller)
  const named = principal?.(Context.unsafeGet(context, HttpServerRequest))
  return Effect.isEffect(named) ? Effect.map(named, (name) => toCaller(name)) : Exit.succeed(toCaller(named))
}

const toCaller = (principal: unknown, isAuthenticated = false): Caller => ({ principal, isAuthenticated })
