// The middleware of `HttpServer.serve` and `toWebHandler` wraps the sending of the response as well as the app. A guard
// outside every route cannot tell whether it is in that place, so it uses these two, which are right in either.
import * as HttpApp from "@effect/platform/HttpApp"
import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import { type HttpServerResponse, isServerResponse } from "@effect/platform/HttpServerResponse"
import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import * as Option from "effect/Option"
import type { App } from "./FirstRun.js"
import { markRefused } from "./Problem.js"

const handlers = HttpApp.currentPreResponseHandlers

const runHandlers = (
  pending: Option.Option<HttpApp.PreResponseHandler>,
  request: HttpServerRequest,
  response: HttpServerResponse
): ReturnType<HttpApp.PreResponseHandler> =>
  Option.isSome(pending) ? pending.value(request, response) : Effect.succeed(response)

// By the tag's key, so that this tier need not load SQL.
const transactionIn = (context: Context.Context<never>): unknown =>
  context.unsafeMap.get("@effect/sql/SqlClient/TransactionConnection")

// Logged here, because a server does not log the failures of its middleware.
const rolledBack = Effect.dieMessage(
  "In a server's middleware, a transaction inside the idempotency guard would roll back every request. Move sql.withTransaction to the router's middleware, or give the guard transaction: PostgresStorage.transaction in its place"
).pipe(Effect.tapErrorCause(Effect.logError))

/**
 * Makes an app return the response that it would have sent, or fail with it if it stands for a failure. The server
 * sends it once the guard is done.
 *
 * The platform calls the pre-response handlers just before it sends, so one that fails stops it. After a success it
 * then tries to send that failure, and calls them a second time. After a failure it does not, and the cause is lost.
 * Middleware between the guard and the app sees that failure, so a transaction there cannot commit.
 */
export const withoutSending = (app: App, request: HttpServerRequest, releaseOn: (status: number) => boolean): App =>
  Effect.withFiberRuntime((guard) => {
    const outer = guard.getFiberRef(handlers)
    const transaction = transactionIn(guard.currentContext)
    let running = true
    let succeeded = false
    let held: { response: HttpServerResponse; handlers: typeof outer } | undefined
    const hold: HttpApp.PreResponseHandler = (current, response) => {
      const pass = Effect.suspend(() => runHandlers(outer, current, response))
      if (!running || current.source !== request.source) return pass
      // A server error confirms nothing, so it may leave, and its cause reaches the logs.
      if (response.status >= 500 && releaseOn(response.status)) {
        return Effect.zipRight(FiberRef.set(handlers, Option.none()), pass)
      }
      return Effect.withFiberRuntime((fiber) => {
        if (transactionIn(fiber.currentContext) !== transaction) return rolledBack
        succeeded = held !== undefined
        held ??= { response, handlers: fiber.getFiberRef(handlers) }
        return Effect.die(response)
      })
    }
    return FiberRef.set(handlers, Option.some(hold)).pipe(
      Effect.zipRight(app),
      Effect.ensuring(Effect.sync(() => (running = false))),
      Effect.exit,
      Effect.flatMap((exit): App => {
        if (held === undefined) return exit
        const { response } = held
        if (!succeeded && isPlatformError(response)) markRefused(request)
        return Effect.zipRight(FiberRef.set(handlers, held.handlers), succeeded ? response : Effect.fail(response))
      })
    )
  })

// What the platform answers for an unknown route, a ParseError or a defect. None of them is stored inside a route either.
const isPlatformError = ({ body, status }: HttpServerResponse): boolean =>
  body._tag === "Empty" && (status === 400 || status === 404 || status >= 500)

/** Runs the pending pre-response handlers, such as CORS. The server skips them for an answer of its middleware's own. */
export const withOuterHandlers = (answer: App, request: HttpServerRequest): App =>
  Effect.flatMap(Effect.catchIf(answer, isServerResponse, Effect.succeed), (response) =>
    Effect.flatMap(FiberRef.getAndSet(handlers, Option.none()), (pending) => runHandlers(pending, request, response))
  )
