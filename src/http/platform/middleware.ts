import type * as HttpApp from "@effect/platform/HttpApp"
import { isServerError } from "@effect/platform/HttpServerError"
import * as Respondable from "@effect/platform/HttpServerRespondable"
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import { dual } from "effect/Function"
import type * as Scope from "effect/Scope"
import { type App, isPlatformsOwn } from "../../compat/preResponse.js"
import type { Requirements, TransactionChoice } from "../../guard/Options.js"
import { type RequestOptions, toSettings } from "../Options.js"
import { guardApp, type GuardOptions } from "./guardApp.js"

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
