// The platform runs a request's pre-response handlers just before it sends. These functions move that moment.
import * as HttpApp from "@effect/platform/HttpApp"
import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import { type HttpServerResponse, isServerResponse, setStatus } from "@effect/platform/HttpServerResponse"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import * as Option from "effect/Option"
import { transactionIn } from "./sqlContext.js"

/** What answers a request, whatever it needs and however it fails. */
export type App = Effect.Effect<HttpServerResponse, unknown, unknown>

type Handled = ReturnType<HttpApp.PreResponseHandler>
type Handlers = Option.Option<HttpApp.PreResponseHandler>

const handlers = HttpApp.currentPreResponseHandlers

const runHandlers = (pending: Handlers, request: HttpServerRequest, response: HttpServerResponse): Handled =>
  Option.isSome(pending) ? pending.value(request, response) : Effect.succeed(response)

const pendingNow = (): Handlers => Option.getOrThrow(Fiber.getCurrentFiber()).getFiberRef(handlers)

/** Keeps an app's own handlers apart from those that were there before it, such as CORS. Use it on the app's fiber. */
export class InnerHandlers {
  #outer: Handlers = Option.none()
  #skipsOuter = false

  /** The app appends its handlers to the outer ones, which are wrapped so that `apply` can skip them. */
  collect(app: App): App {
    this.#outer = pendingNow()
    if (Option.isNone(this.#outer)) return app
    const skippable: HttpApp.PreResponseHandler = (request, response) =>
      this.#skipsOuter ? Effect.succeed(response) : runHandlers(this.#outer, request, response)
    return Effect.zipRight(FiberRef.set(handlers, Option.some(skippable)), app)
  }

  /** Runs the app's handlers now, and leaves only the outer ones for the server. */
  apply(request: HttpServerRequest, response: HttpServerResponse): App {
    const all = pendingNow()
    if (Option.isNone(all)) return Exit.succeed(response)
    this.#skipsOuter = true
    return Effect.zipRight(FiberRef.set(handlers, this.#outer), all.value(request, response))
  }
}

// Logged here, because a server does not log the failures of its middleware.
const rolledBack = Effect.dieMessage(
  "In a server's middleware, a transaction inside the idempotency guard would roll back every request. Move sql.withTransaction to the router's middleware, or give the guard transaction: PostgresStorage.transaction in its place"
).pipe(Effect.tapErrorCause(Effect.logError))

/**
 * The middleware of `HttpServer.serve` and `toWebHandler` wraps the sending as well as the app. This makes such an app
 * return the response that it would have sent, or fail with it if it stands for a failure. Any other app is unchanged.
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
    let stopped: { response: HttpServerResponse; handlers: typeof outer } | undefined
    const stopSending: HttpApp.PreResponseHandler = (current, response) => {
      const pass = Effect.suspend(() => runHandlers(outer, current, response))
      if (!running || current.source !== request.source) return pass
      // A 5xx that releases the key promises nothing, so it may be sent at once. Its cause then reaches the logs.
      if (response.status >= 500 && releaseOn(response.status)) {
        return Effect.zipRight(FiberRef.set(handlers, Option.none()), pass)
      }
      return Effect.withFiberRuntime((fiber) => {
        if (transactionIn(fiber.currentContext) !== transaction) return rolledBack
        succeeded = stopped !== undefined
        stopped ??= { response, handlers: fiber.getFiberRef(handlers) }
        return Effect.die(response)
      })
    }
    return FiberRef.set(handlers, Option.some(stopSending)).pipe(
      Effect.zipRight(app),
      Effect.ensuring(Effect.sync(() => (running = false))),
      Effect.exit,
      Effect.flatMap((exit): App => {
        if (stopped === undefined) return exit
        const { response } = stopped
        const result = succeeded ? response : Effect.fail(markIfPlatformsOwn(response))
        return Effect.zipRight(FiberRef.set(handlers, stopped.handlers), result)
      })
    )
  })

const platformsOwn = Symbol.for("effect-idempotency/platformsOwn")

// The platform answers an unknown route, a ParseError or a defect with a shared, empty response. So this marks a copy.
const markIfPlatformsOwn = (response: HttpServerResponse): HttpServerResponse => {
  const { body, status, statusText } = response
  if (body._tag !== "Empty" || (status !== 400 && status !== 404 && status < 500)) return response
  return Object.assign(setStatus(response, status, statusText), { [platformsOwn]: true })
}

/** Whether `withoutSending` failed with the platform's answer to an error that the application left to it. */
export const isPlatformsOwn = (error: object): boolean => platformsOwn in error

/** Runs the pending pre-response handlers, such as CORS. The server skips them for an answer of its middleware's own. */
export const withOuterHandlers = (answer: App, request: HttpServerRequest): App =>
  Effect.flatMap(Effect.catchIf(answer, isServerResponse, Effect.succeed), (response) =>
    Effect.flatMap(FiberRef.getAndSet(handlers, Option.none()), (pending) => runHandlers(pending, request, response))
  )
