import type * as HttpApp from "@effect/platform/HttpApp"
import type { HttpMethod } from "@effect/platform/HttpMethod"
import { isServerError } from "@effect/platform/HttpServerError"
import * as Respondable from "@effect/platform/HttpServerRespondable"
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import { dual } from "effect/Function"
import type * as Scope from "effect/Scope"
import type { Requirements, TransactionChoice } from "../guard/Options.js"
import type { App, Respond } from "./FirstRun.js"
import { guardRequest } from "./guardRequest.js"
import { type GuardOptions, toSettings } from "./Options.js"
import { toMethods } from "./protocol.js"

/** The options of `withIdempotency`. */
export interface Options<E = never, R = never, T extends TransactionChoice = never> extends GuardOptions<E, R, T> {
  /** Whether a guarded method without a key gets 400. Default false: it runs unguarded. */
  readonly required?: boolean | undefined
  /** The methods to guard. On any other the header is ignored. Default POST and PATCH. */
  readonly methods?: ReadonlyArray<HttpMethod> | undefined
}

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

// Only an error that knows its own response. What the others come to is up to the middleware outside.
const respond: Respond = (cause) => {
  const reasons = [...Cause.failures(cause), ...Cause.defects(cause)]
  const known = reasons.length > 0 && reasons.every((each) => Respondable.isRespondable(each) && !isServerError(each))
  return known ? Respondable.toResponse(reasons[0] as Respondable.Respondable) : Effect.failCause(cause)
}

/**
 * Middleware that runs a request once for each caller and `Idempotency-Key`, and replays its response to retries.
 * Put authentication outside it, and whatever turns errors into responses inside it.
 *
 * @example
 * routes.pipe(HttpRouter.use(HttpTier.withIdempotency({ name: "shop", principal: CurrentUser })), HttpRouter.use(authenticate))
 */
export const withIdempotency: Middleware = dual(2, (app: App, options: Options<unknown, unknown, TransactionChoice>) =>
  guardRequest(
    { app, respond, required: options.required === true, methods: toMethods(options.methods) },
    toSettings(options)
  )
)
