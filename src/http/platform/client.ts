import * as Cookies from "@effect/platform/Cookies"
import type { HttpBody } from "@effect/platform/HttpBody"
import * as HttpClient from "@effect/platform/HttpClient"
import { isHttpClientError, RequestError } from "@effect/platform/HttpClientError"
import * as HttpClientRequest from "@effect/platform/HttpClientRequest"
import * as HttpClientResponse from "@effect/platform/HttpClientResponse"
import * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { dual } from "effect/Function"
import * as Predicate from "effect/Predicate"
import * as Random from "effect/Random"
import { randomUUID } from "node:crypto"
import { serializeItem } from "structured-headers"
import type { ClientHalves } from "../../compat/clientHalves.js"
import { backoff } from "../../core/backoff.js"
import { type DurationInput, toCount, toMillis } from "../../core/options.js"
import { isTransient, keyHeader, maxKeyLength, type Method, parseKey, toMethods } from "../rules.js"

/** The options of `withRetries`. */
export interface RetryOptions {
  /** The most times that one request is sent. Default 10. */
  readonly attempts?: number | undefined
  /** No attempt starts later than this after the first. It does not cut an attempt short. Default 1 minute. */
  readonly within?: DurationInput | undefined
  /** The methods that get a key and retries. Others pass through. Default POST and PATCH. */
  readonly methods?: ReadonlyArray<Method> | undefined
}

/** The two ways to call `withRetries`: in a pipe, or with the client first. */
export interface WithRetries {
  (options?: RetryOptions): <E, R>(client: Client<E, R>) => Client<E | RequestError, R>
  <E, R>(client: Client<E, R>, options?: RetryOptions): Client<E | RequestError, R>
}

type Client<E, R> = HttpClient.HttpClient.With<E, R>
type ClientRequest = HttpClientRequest.HttpClientRequest
type ClientResponse = HttpClientResponse.HttpClientResponse
type Sent = Effect.Effect<ClientResponse, unknown, unknown>
type Attempt = Either.Either<ClientResponse, unknown>

// The request is in flight or was put off, or a proxy got no answer: 520 to 524 are Cloudflare's 502 and 504. Not 500,
// which is the application's own failure and would most likely come again.
const retriedStatuses = new Set([408, 409, 425, 429, 502, 503, 504, 520, 521, 522, 523, 524])

const pauses = { min: 100, max: 5000 }
const maxReadAhead = 1 << 20

class GivenKey extends Context.Reference<GivenKey>()("effect-idempotency/GivenKey", {
  defaultValue: (): { readonly key: string; seen: boolean } | undefined => undefined
}) {}

/**
 * Sends a call under a key of your own, such as an order's id. The client must come from `withRetries`. Wrap one call:
 * every request inside gets this key, unless it has the header. A key that is not 1 to 255 printable ASCII characters
 * fails the call with a `RequestError`, before anything is sent.
 *
 * @example
 * client.payments.pay({ payload }).pipe(HttpTier.withKey(order.id))
 */
export const withKey =
  (key: string) =>
  <A, E, R>(call: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
    Effect.suspend(() => {
      const given = { key, seen: false }
      const warning = Effect.logWarning("The key of withKey was not sent: no request used a client from withRetries")
      const warnIfUnseen = Effect.when(warning, () => !given.seen)
      return Effect.ensuring(Effect.provideService(call, GivenKey, given), warnIfUnseen)
    })

const setKey = (request: ClientRequest, key: string): Effect.Effect<ClientRequest, RequestError> => {
  if (keyHeader in request.headers) return Effect.succeed(request)
  const header = Either.try(() => serializeItem(key))
  if (Either.isRight(header) && parseKey(header.right, true) === key) {
    return Effect.succeed(HttpClientRequest.setHeader(request, keyHeader, header.right))
  }
  const description = `The key of withKey must be 1 to ${maxKeyLength} printable ASCII characters`
  return Effect.fail(new RequestError({ request, reason: "Encode", description }))
}

/**
 * Gives each request an `Idempotency-Key`, unless it has one or is inside `withKey`. It sends it again under that key
 * after a connection error, a timeout, a proxy's error such as 502, or a status that means "later", such as 409 or 503.
 * It honours `Retry-After`. At its bound, the last response or error comes out.
 * Use it only for servers that honour the header. A streamed request body is sent once.
 *
 * @example
 * HttpApiClient.make(api, { baseUrl, transformClient: HttpTier.withRetries() })
 */
export const withRetries: WithRetries = dual(
  (args) => Predicate.hasProperty(args[0], HttpClient.TypeId),
  (client: ClientHalves, options: RetryOptions = {}) => {
    const attempts = toCount("attempts", options.attempts ?? 10)
    const within = toMillis("within", options.within ?? "1 minute", { infinite: true })
    const methods = toMethods(options.methods)

    // Only the client's second half is repeated, so every attempt sends the same request.
    const sendOnce = (request: ClientRequest): Sent => client.postprocess(Effect.succeed(request))
    const send = Effect.fnUntraced(function* (request: ClientRequest) {
      const deadline = (yield* Clock.currentTimeMillis) + within
      for (let sent = 1; ; sent++) {
        const attempt: Attempt = yield* Effect.either(Effect.flatMap(sendOnce(request), readAhead))
        if (sent === attempts || !isWorthRetrying(attempt) || !canResend(request.body)) return attempt
        const now = yield* Clock.currentTimeMillis
        const jittered = backoff(pauses, sent - 1) * (yield* Random.nextRange(0.5, 1))
        const pause = Math.max(jittered, retryAfter(responseOf(attempt), now))
        if (now + pause > deadline) return attempt
        yield* Effect.sleep(pause)
      }
    })

    return HttpClient.makeWith((prepared: Effect.Effect<ClientRequest, unknown, unknown>) => {
      // Running this same Effect again is a new request, unless the last run got no final response: then it is a retry.
      const unsettled: Array<string> = []
      const dispatch = (request: ClientRequest): Sent => {
        if (!methods.has(request.method)) return sendOnce(request)
        if (keyHeader in request.headers) return Effect.flatten(send(request))
        const key = unsettled.pop() ?? serializeItem(randomUUID())
        const sent = Effect.onExit(send(HttpClientRequest.setHeader(request, keyHeader, key)), (exit) => {
          const response = exit._tag === "Success" ? responseOf(exit.value) : undefined
          if (response === undefined || isTransient(response.status)) unsettled.push(key)
          return Effect.void
        })
        return Effect.flatten(sent)
      }
      return Effect.flatMap(GivenKey, (given) => {
        if (given === undefined) return Effect.flatMap(prepared, dispatch)
        given.seen = true
        return prepared.pipe(
          Effect.flatMap((request) => setKey(request, given.key)),
          Effect.flatMap(dispatch),
          // The client may make requests of its own on the way, such as for a token.
          Effect.provideService(GivenKey, undefined)
        )
      })
    }, client.preprocess)
  }
)

// `filterStatusOk` on the inner client turns a response into an error.
const responseOf = (attempt: Attempt): ClientResponse | undefined => {
  if (Either.isRight(attempt)) return attempt.right
  return isHttpClientError(attempt.left) && attempt.left._tag === "ResponseError" ? attempt.left.response : undefined
}

const isWorthRetrying = (attempt: Attempt): boolean => {
  const status = responseOf(attempt)?.status
  if (status !== undefined) return retriedStatuses.has(status)
  const error = Either.merge(attempt)
  return Cause.isTimeoutException(error) || (isHttpClientError(error) && error.reason === "Transport")
}

// A stream may have nothing left for a second attempt, which would then run with a body cut short.
const canResend = (body: HttpBody): boolean =>
  body._tag === "Raw" ? !Predicate.hasProperty(body.body, Symbol.asyncIterator) : body._tag !== "Stream"

/** In milliseconds. The header holds seconds or a date. */
const retryAfter = (response: ClientResponse | undefined, now: number): number => {
  const header = response?.headers["retry-after"] ?? ""
  if (/^\d+(\.\d+)?$/.test(header)) return Number(header) * 1000
  // HTTP's dates are all in GMT, but the asctime form does not say so, and would be read as local time.
  return Date.parse(/:\d\d \d{4}$/.test(header) ? `${header} GMT` : header) - now || 0
}

/** Reads a short body now, so that a connection which breaks in the middle of it is retried too. */
const readAhead = (response: ClientResponse): Effect.Effect<ClientResponse, RequestError> => {
  const { request, status } = response
  const length = Number(response.headers["content-length"])
  // A web Response cannot be made with a body and one of these statuses.
  const isRebuildable = ![204, 205, 304].includes(status) && status <= 599
  if (!(isRebuildable && length > 0 && length <= maxReadAhead)) return Effect.succeed(response)
  return Effect.mapBoth(response.arrayBuffer, {
    onFailure: (cause) =>
      new RequestError({ request, reason: "Transport", description: "The response broke off", cause }),
    onSuccess: (body) => {
      const headers = new Headers(Object.entries(response.headers).filter(([name]) => name !== "set-cookie"))
      for (const cookie of Cookies.toSetCookieHeaders(response.cookies)) headers.append("set-cookie", cookie)
      return HttpClientResponse.fromWeb(request, new Response(body, { status, headers }))
    }
  })
}
