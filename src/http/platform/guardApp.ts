// The protocol's adapter for `@effect/platform`. `withIdempotency` and `guardHandlers` differ only in their `Route`.
import type { SizeInput } from "@effect/platform/FileSystem"
import type * as HttpApp from "@effect/platform/HttpApp"
import { RouteContext } from "@effect/platform/HttpRouter"
import { isServerError } from "@effect/platform/HttpServerError"
import { HttpServerRequest, MaxBodySize } from "@effect/platform/HttpServerRequest"
import * as Respondable from "@effect/platform/HttpServerRespondable"
import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { dual } from "effect/Function"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { andThen } from "../../compat/andThen.js"
import { bodyOf, keepBody } from "../../compat/keepBody.js"
import { type App, InnerHandlers, isPlatformsOwn, withOuterHandlers, withoutSending } from "../../compat/preResponse.js"
import { traceServices } from "../../compat/servicesRead.js"
import { currentCall } from "../../guard/Call.js"
import type { Requirements, TransactionChoice } from "../../guard/Options.js"
import type { AppEffect, Caller, Exchange } from "../Exchange.js"
import { type RequestOptions, type ServerOptions, type Settings, toSettings } from "../Options.js"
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
    const app = isInRoute ? route.app : withoutSending(route.app, request, settings.releaseOn)
    // Pre-response handlers that the app adds are part of its response, so they run before it is stored.
    const handlers = new InnerHandlers()
    const maxBodySize = route.maxBodySize ?? Context.get(context, MaxBodySize)
    const { headers, method, originalUrl: url } = request
    const exchange: Exchange = {
      request: { method, url, headers, body: () => bodyOf(request) },
      maxBodyBytes: Option.isSome(maxBodySize) ? Number(maxBodySize.value) : undefined,
      caller: () => callerOf(route.principal, context),
      keepBody: (body) => keepBody(request, body),
      run: () => andThen(handlers.collect(app), toPlain),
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

/** The options of `withIdempotency`. */
export interface Options<E = never, R = never, T extends TransactionChoice = never>
  extends GuardOptions<E, R, T>, RequestOptions {}

/** The two ways to guard an app: as middleware, or with the app first. */
export interface Middleware {
  <PE = never, PR = never, T extends TransactionChoice = never>(
    options: Options<PE, PR, T>
  ): <E, R>(app: HttpApp.Default<E, R>) => HttpApp.Default<E | PE, R | PR | Requirements<T> | Scope.Scope>
  <E, R, PE = never, PR = never, T extends TransactionChoice = never>(
    app: HttpApp.Default<E, R>,
    options: Options<PE, PR, T>
  ): HttpApp.Default<E | PE, R | PR | Requirements<T> | Scope.Scope>
}

// The platform's own errors, such as an unknown route, are never stored. Nor are errors that do not know their response.
const hasResponse = (error: unknown): error is Respondable.Respondable =>
  Respondable.isRespondable(error) && !isServerError(error) && !isPlatformsOwn(error)

const respond = (cause: Cause.Cause<unknown>): App => {
  const errors = [...Cause.failures(cause), ...Cause.defects(cause)]
  return errors.length > 0 && errors.every(hasResponse) ? Respondable.toResponse(errors[0]!) : Effect.failCause(cause)
}

/**
 * Middleware that runs a request once for each caller and `Idempotency-Key`, and replays its response to retries.
 * Put authentication outside it, and whatever turns errors into responses inside it.
 *
 * @example
 * routes.pipe(HttpRouter.use(HttpTier.withIdempotency({ name: "shop", principal: CurrentUser })), HttpRouter.use(authenticate))
 */
export const withIdempotency: Middleware = dual(2, (app: App, options: Options<unknown, unknown, TransactionChoice>) =>
  guardApp({ app, respond, principal: options.principal }, toSettings(options))
)
