import * as HttpApp from "@effect/platform/HttpApp"
import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Respondable from "@effect/platform/HttpServerRespondable"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import * as Data from "effect/Data"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { type IdempotencyError, isIdempotencyError } from "../core/Errors.js"

export const problemJson = "application/problem+json"

export const kinds = {
  "missing-key": { status: 400, title: "Idempotency-Key is missing" },
  "invalid-key": { status: 400, title: "Idempotency-Key is not valid" },
  "incomplete-body": { status: 400, title: "The request body broke off" },
  "in-flight": { status: 409, title: "A request with this Idempotency-Key is in flight" },
  "response-unavailable": { status: 410, title: "The response to this request was not kept" },
  "body-too-large": { status: 413, title: "The request body is too large" },
  "key-reused": { status: 422, title: "Idempotency-Key was used for another request" },
  "credentials-changed": { status: 422, title: "Idempotency-Key was used with other credentials" },
  "no-principal": { status: 500, title: "The caller could not be named" },
  "storage-unavailable": { status: 503, title: "Idempotency-Key cannot be checked now" },
  "claim-lost": { status: 503, title: "The request was not confirmed" }
} as const

/** Why a request was refused. It is the last part of the problem's `type`. */
export type Reason = keyof typeof kinds

export const typePrefix = "urn:effect-idempotency:"

/** An RFC 9457 problem about a request's `Idempotency-Key`. As a route's failure, it is its own response. */
export class Problem extends Data.TaggedError("IdempotencyProblem")<{
  /** Why the request was refused. */
  readonly reason: Reason
  /** The cause and the remedy, for a person. It never quotes the key or the body. */
  readonly detail: string
}> {
  /** The HTTP status. */
  get status(): number {
    return kinds[this.reason].status
  }

  override get message(): string {
    return this.detail
  }

  /** The `application/problem+json` response. */
  [Respondable.symbol](): Effect.Effect<HttpServerResponse.HttpServerResponse> {
    return Effect.succeed(toResponse(this))
  }
}

/** What a `Problem` says, and for how many seconds to hold off. Cheaper to make than an Error. */
export interface Refusal {
  readonly reason: Reason
  readonly detail: string
  readonly retryAfter?: number
}

interface ProblemBody {
  readonly type: string
  readonly title: string
  readonly status: number
  readonly detail: string
}

export const toBody = ({ detail, reason }: Refusal): ProblemBody => ({
  type: typePrefix + reason,
  ...kinds[reason],
  detail
})

export const toResponse = (refusal: Refusal): HttpServerResponse.HttpServerResponse =>
  HttpServerResponse.unsafeJson(toBody(refusal), {
    status: kinds[refusal.reason].status,
    contentType: problemJson,
    headers: refusal.retryAfter === undefined ? undefined : { "retry-after": String(refusal.retryAfter) }
  })

export const inFlight = (retryAfter: number): Refusal => ({
  reason: "in-flight",
  detail: "The first request with this key has not finished. Send this one again after Retry-After.",
  retryAfter
})

export const unavailable = (why: string): Refusal => ({
  reason: "response-unavailable",
  detail: `${why} It will not run again under this key. Look the result up at its source.`
})

const refusalOf = (error: IdempotencyError): Refusal => {
  switch (error._tag) {
    case "InFlight":
      return inFlight(Math.ceil(Duration.toSeconds(error.retryAfter)))
    case "KeyReused":
      return {
        reason: "key-reused",
        detail:
          "This key was first sent with another body, query, path or method. Send a new request under a new key. If none of those changed, the credentials may have."
      }
    case "ResultUnavailable":
      return unavailable(
        error.reason === "notStored"
          ? "This request was processed, but its response was too large to keep, or could not be encoded."
          : "This request was seen before, but this server cannot read its record."
      )
    case "StorageError":
      return {
        reason: "storage-unavailable",
        detail: "Storage did not answer. Retry with the same key.",
        retryAfter: 1
      }
    case "ClaimLost":
      return {
        reason: "claim-lost",
        detail: "This request started, but was stopped or overtaken. Retry with the same key.",
        retryAfter: 1
      }
    case "InvalidKey":
      return error.part === "key"
        ? { reason: "invalid-key", detail: `The key ${error.problem}.` }
        : { reason: "no-principal", detail: "The server could not tell whose request this is, so it did not run it." }
  }
}

/** What the client is told of a guard's error. The server's own faults are logged, as the response hides their cause. */
export const refuse = (error: IdempotencyError): Effect.Effect<Refusal> => {
  const refusal = refusalOf(error)
  if (kinds[refusal.reason].status < 500) return Effect.succeed(refusal)
  const advice =
    error._tag === "InvalidKey" ? `The principal ${error.problem}. Authentication must run before the guard` : undefined
  return Effect.as(Effect.logError(advice ?? error.message), refusal)
}

// On the request's source, which every copy of the request and every fiber of its handler share.
const refused = Symbol.for("effect-idempotency/refused")

/** Notes that an error which this request answers with is not the handler's own verdict, and must not be stored. */
export const markRefused = (request: HttpServerRequest): void => {
  Object.assign(request.source as object, { [refused]: true })
}

/** Whether a response is a `Problem`, or an error that `markRefused` has disowned. */
export const isRefusal = (request: HttpServerRequest, response: HttpServerResponse.HttpServerResponse): boolean => {
  const { body, headers, status } = response
  if (status < 400) return false
  if (refused in (request.source as object)) return true
  return (
    headers["content-type"] === problemJson && body._tag === "Uint8Array" && Buffer.from(body.body).includes(typePrefix)
  )
}

/**
 * Turns the guard's errors into a `Problem`, which answers with the right status and `Retry-After`. An `HttpApi`
 * endpoint declares it through `acceptsKey` or `idempotent`. The handler's own errors pass through.
 *
 * @example
 * handlers.handle("pay", ({ payload }) => HttpTier.orProblem(pay(payload)))
 */
export const orProblem = <A, E, R>(
  self: Effect.Effect<A, E, R>
): Effect.Effect<A, Exclude<E, IdempotencyError> | Problem, R> =>
  Effect.catchIf(self, isIdempotencyError, (error) =>
    Effect.gen(function* () {
      const { detail, reason, retryAfter } = yield* refuse(error as IdempotencyError)
      const problem = new Problem({ reason, detail })
      // HttpApi encodes a declared error without headers.
      const addHeader: HttpApp.PreResponseHandler = (_, response) =>
        response.status === problem.status
          ? HttpServerResponse.setHeader(response, "retry-after", String(retryAfter))
          : response
      if (retryAfter !== undefined) yield* HttpApp.appendPreResponseHandler(addHeader)
      return yield* problem
    })
  ) as Effect.Effect<A, Exclude<E, IdempotencyError> | Problem, R>
