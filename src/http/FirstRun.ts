import * as HttpApp from "@effect/platform/HttpApp"
import type * as HttpBody from "@effect/platform/HttpBody"
import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import type { HttpServerResponse } from "@effect/platform/HttpServerResponse"
import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberRef from "effect/FiberRef"
import * as Option from "effect/Option"
import { isIdempotencyError } from "../core/Errors.js"
import { currentCall } from "../guard/Call.js"
import { hasInnerFailure } from "../guard/innerFailures.js"
import { limitsOf } from "../guard/policy.js"
import { andThen } from "../compat/andThen.js"
import { Storage } from "../Storage.js"
import type { Settings } from "./Options.js"
import { withPlainBody } from "./plainBody.js"
import { isRefusal } from "./Problem.js"
import { record, type Recording } from "./Recording.js"
import { store, storeBody, type StoredCredentials, type StoredResponse } from "./storedResponse.js"

/** What answers a request, whatever it needs and however it fails. */
export type App = Effect.Effect<HttpServerResponse, unknown, unknown>

/** The response that a failure stands for. It fails for a failure that is left to the middleware outside. */
export type Respond = (cause: Cause.Cause<unknown>) => App

type Stored = Effect.Effect<StoredResponse, unknown, unknown>

// Any failure but a stored response releases the key.
export const released: unique symbol = Symbol("released")
const release = Exit.fail(released)
const handlers = HttpApp.currentPreResponseHandlers

/** One run of an app inside the guard. The guard sees only what to store; what the first caller gets waits here. */
export class FirstRun {
  /** The first caller's answer, once the app has run. */
  answer: App | undefined = undefined
  /** Set if the key was released for a redirect. */
  redirect: StoredResponse | undefined = undefined
  #recording: Recording | undefined = undefined
  #outerHandlersPaused = false
  #hasInnerFailure = false
  readonly #request: HttpServerRequest
  readonly #settings: Settings
  readonly #context: Context.Context<never>
  readonly #keyed: boolean
  readonly #credentials: StoredCredentials | undefined

  constructor(
    request: HttpServerRequest,
    settings: Settings,
    context: Context.Context<never>,
    keyed: boolean,
    credentials: StoredCredentials | undefined
  ) {
    this.#request = request
    this.#settings = settings
    this.#context = context
    this.#keyed = keyed
    this.#credentials = credentials
  }

  /**
   * The guard's handler. Pre-response handlers that the app adds are part of its response, so they run before it is
   * stored. Those from outside the guard, such as CORS, run later, and on a replay too.
   */
  handler(app: App, respond: Respond, outer: Option.Option<HttpApp.PreResponseHandler>): Stored {
    const run = Effect.matchCauseEffect(app, {
      onSuccess: (response) => this.#finish(response, outer),
      onFailure: (cause) => {
        this.answer = Exit.failCause(cause)
        // An HttpApi can declare an inner guard's error as one of its own.
        if (Array.from(Cause.failures(cause)).some(isIdempotencyError)) return release
        return Effect.flatMap(Effect.exit(respond(cause)), (exit) =>
          Exit.isFailure(exit) || this.#releases(exit.value)
            ? release
            : // As a final error, which undoes the writes of the guard's transaction.
              Effect.flatMap(this.#finish(exit.value, outer), Effect.fail)
        )
      }
    })
    if (Option.isNone(outer)) return run
    const pausable: HttpApp.PreResponseHandler = (request, response) =>
      this.#outerHandlersPaused ? Effect.succeed(response) : outer.value(request, response)
    return Effect.zipRight(FiberRef.set(handlers, Option.some(pausable)), run)
  }

  /** The run does not count, and its response will not be sent. */
  abandon(): void {
    this.#recording?.abandon()
  }

  #finish(response: HttpServerResponse, outer: Option.Option<HttpApp.PreResponseHandler>): Stored {
    return Effect.withFiberRuntime((fiber) => {
      this.#hasInnerFailure = hasInnerFailure(fiber.getFiberRef(currentCall))
      const all = fiber.getFiberRef(handlers)
      if (Option.isNone(all)) return this.#judge(response)
      this.#outerHandlersPaused = true
      return FiberRef.set(handlers, outer).pipe(
        Effect.zipRight(all.value(this.#request, response)),
        Effect.flatMap((final) => this.#judge(final))
      )
    })
  }

  #releases(response: HttpServerResponse): boolean {
    if (response.status >= 400 && this.#hasInnerFailure) return true
    if (!this.#settings.releaseOn(response.status)) return isRefusal(this.#request, response)
    if (response.status >= 300 && response.status < 400) this.redirect = this.#store(response, {})
    return true
  }

  #store(response: HttpServerResponse, body: Parameters<typeof store>[1]): StoredResponse {
    return store(response, this.#credentials === undefined ? body : { ...body, credentials: this.#credentials })
  }

  #judge(response: HttpServerResponse): Stored {
    // First, because a raw web Response brings a status of its own.
    return andThen(withPlainBody(response), (plain) => {
      this.answer = Exit.succeed(plain)
      if (this.#releases(plain)) return release
      if (!this.#keyed || plain.body._tag === "Empty") return Exit.succeed(this.#store(plain, {}))
      return this.#capture(plain)
    })
  }

  #capture(response: HttpServerResponse): Stored {
    const body = response.body as HttpBody.Stream | HttpBody.Uint8Array
    const { policy } = this.#settings
    const maxBytes = limitsOf(Context.unsafeGet(this.#context, Storage), policy).maxResultBytes
    const length = body._tag === "Stream" ? Number(response.headers["content-length"]) : body.body.length
    if (length > maxBytes) {
      const warning = `The response was not stored, because it is larger than maxResultBytes (${maxBytes}). Retries get 410`
      return Effect.as(Effect.logWarning(warning), this.#store(response, { dropped: true }))
    }
    if (body._tag !== "Stream") return Exit.succeed(this.#store(response, storeBody(body.body)))
    // In the request's context, so that nothing which outlives the guard's transaction holds on to it.
    return record(response, body.stream, policy, maxBytes).pipe(
      Effect.mapInputContext(() => this.#context as Context.Context<Storage>),
      Effect.map((recording) => {
        this.#recording = recording
        this.answer = recording.start
        return this.#store(response, { streamed: recording.id })
      }),
      Effect.uninterruptible
    )
  }
}
