import * as HttpApp from "@effect/platform/HttpApp"
import * as Respondable from "@effect/platform/HttpServerRespondable"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import { type IdempotencyError, isIdempotencyError } from "../../core/Errors.js"
import { explain, kinds, type Reason, toResponse } from "../problems.js"
import { fromPlain } from "./responses.js"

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
    return Effect.succeed(fromPlain(toResponse(this)))
  }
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
      const { detail, reason, retryAfter } = yield* explain(error as IdempotencyError)
      const problem = new Problem({ reason, detail })
      // HttpApi encodes a declared error without headers.
      const setHeader = HttpServerResponse.setHeader("retry-after", String(retryAfter))
      const addHeader: HttpApp.PreResponseHandler = (_, response) =>
        response.status === problem.status ? setHeader(response) : response
      if (retryAfter !== undefined) yield* HttpApp.appendPreResponseHandler(addHeader)
      return yield* problem
    })
  ) as Effect.Effect<A, Exclude<E, IdempotencyError> | Problem, R>
