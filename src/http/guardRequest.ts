import type { SizeInput } from "@effect/platform/FileSystem"
import * as HttpApp from "@effect/platform/HttpApp"
import { RouteContext } from "@effect/platform/HttpRouter"
import { HttpServerRequest, MaxBodySize } from "@effect/platform/HttpServerRequest"
import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import { identity } from "effect/Function"
import * as Option from "effect/Option"
import { type IdempotencyError, isIdempotencyError, type KeyReused } from "../core/Errors.js"
import { currentCall } from "../guard/Call.js"
import { digestOf } from "../core/fingerprint.js"
import { guard } from "../Idempotency.js"
import { andThen } from "../compat/andThen.js"
import * as Storage from "../Storage.js"
import { credentialsChanged, hasCredentials, storeCredentials } from "./credentials.js"
import { fingerprintOf, prefixOf, prefixesOf } from "./fingerprint.js"
import { type App, FirstRun, released, type Respond } from "./FirstRun.js"
import { keepBody } from "./keepBody.js"
import type { Settings } from "./Options.js"
import { callerOf } from "./principal.js"
import { inFlight, refuse, toResponse, unavailable } from "./Problem.js"
import { keyHeader, parseKey } from "./protocol.js"
import { readBody } from "./readBody.js"
import { recorded } from "./Recording.js"
import { findRedirect, storeRedirect } from "./redirects.js"
import { withOuterHandlers, withoutSending } from "./serverMiddleware.js"
import { responseIn, restore, type StoredResponse } from "./storedResponse.js"

/** What differs between the router's form and `HttpApi`'s. */
interface Route {
  readonly app: App
  readonly respond: Respond
  readonly required: boolean
  /** None guards every method. */
  readonly methods?: ReadonlySet<string>
  /** An endpoint's own limit, which takes the place of `MaxBodySize`. */
  readonly maxBodySize?: Option.Option<SizeInput> | undefined
}

/** A keyed request, read to its end. */
interface Keyed {
  readonly key: string
  readonly prefix: string
  readonly fingerprint: string
  readonly authenticated: boolean
}

type RequestFiber = Fiber.RuntimeFiber<unknown, unknown>

/** The whole exchange: key, caller, body, and then the guard. */
export const guardRequest = (route: Route, settings: Settings): App => {
  const { policy, principal, namespace } = settings

  const run = (fiber: RequestFiber, request: HttpServerRequest, keyed?: Keyed): App => {
    const credentials = keyed?.authenticated === false ? storeCredentials(request, keyed.key) : undefined
    const first = new FirstRun(request, settings, fiber.currentContext, keyed !== undefined, credentials)
    const app = isInRoute(fiber) ? route.app : withoutSending(route.app, request, settings.releaseOn)
    const handler = first.handler(app, route.respond, fiber.getFiberRef(HttpApp.currentPreResponseHandlers))
    const answer = (stored: StoredResponse): App =>
      first.answer ?? (mayReplay(request, keyed!, stored) ? replay(stored) : otherCredentials)
    const fingerprint = keyed && keyed.prefix + keyed.fingerprint
    return Effect.matchCauseEffect(
      guard(() => ({ namespace, policy, key: keyed?.key, fingerprint }), handler),
      {
        onSuccess: (stored) => answer(stored as StoredResponse),
        onFailure: (cause) => {
          const error = Cause.isFailType(cause) ? cause.error : undefined
          if (error === released) {
            if (keyed === undefined || first.redirect === undefined) return first.answer!
            return Effect.zipRight(storeRedirect(keyed, first.redirect, policy), first.answer!)
          }
          if (isStored(error)) return answer(error)
          first.abandon()
          if (!isIdempotencyError(error)) return Exit.failCause(cause)
          return error._tag === "KeyReused" ? reused(fiber, request, keyed!, error) : refusal(error)
        }
      }
    )
  }

  // The fingerprints differ. It is a retry all the same if only `Authorization` does, or if it was redirected.
  const reused = Effect.fnUntraced(
    function* (fiber: RequestFiber, request: HttpServerRequest, keyed: Keyed, error: KeyReused) {
      const entry = Option.getOrUndefined(yield* Storage.inspect(keyed.key))
      const prefix = prefixesOf(request, keyed.authenticated).find(
        (each) => each !== keyed.prefix && digestOf(each + keyed.fingerprint) === entry?.fingerprint
      )
      if (prefix !== undefined) return run(fiber, request, { ...keyed, prefix })
      const redirect = yield* findRedirect(keyed)
      if (!mayReplay(request, keyed, redirect ?? responseIn(entry))) return otherCredentials
      return redirect === undefined ? refusal(error) : replay(redirect)
    },
    Effect.matchEffect({ onFailure: refusal, onSuccess: identity<App> })
  )

  const runKeyed = (fiber: RequestFiber, request: HttpServerRequest, given: string): App =>
    andThen(callerOf(settings, request, fiber.currentContext), ({ authenticated, principal: caller }): App => {
      const key = principal === null ? namespace.key(given)! : namespace.keyFor(caller, given)!
      if (typeof key === "object") return refusal(key)
      const ownLimit = route.maxBodySize ?? Context.get(fiber.currentContext, MaxBodySize)
      const limit = Math.min(settings.maxBodyBytes, Number(Option.getOrElse(ownLimit, () => Infinity)))
      return andThen(readBody(request, limit), (body): App => {
        if (!Buffer.isBuffer(body)) return Exit.succeed(toResponse(body))
        keepBody(request, body)
        const prefix = prefixOf(request, principal !== null || authenticated)
        // A hang-up interrupts this fiber. The handler has one of its own, which `maxRun` and shutdown still stop.
        return andThen(fingerprintOf(request, body), (fingerprint) =>
          Effect.uninterruptible(run(fiber, request, { key, prefix, fingerprint, authenticated }))
        )
      })
    })

  return Effect.withFiberRuntime((fiber): App => {
    const request = Context.unsafeGet(fiber.currentContext, HttpServerRequest)
    if (route.methods?.has(request.method) === false) return route.app
    const given = parseKey(request.headers[keyHeader], route.required)
    // A handler that counts on the guard's transaction needs it without a key too.
    if (given === undefined && typeof policy.transaction !== "object") {
      namespace.metrics.keyless(1)
      return route.app
    }
    const answer =
      typeof given === "string"
        ? runKeyed(fiber, request, given)
        : given === undefined
          ? run(fiber, request)
          : Exit.succeed(toResponse(given))
    const isOutermost = !isInRoute(fiber) && fiber.getFiberRef(currentCall) === undefined
    return isOutermost ? withOuterHandlers(answer, request) : answer
  })
}

const isInRoute = (fiber: RequestFiber): boolean => fiber.currentContext.unsafeMap.has(RouteContext.key)

const isStored = (error: unknown): error is StoredResponse =>
  typeof error === "object" && error !== null && !(error instanceof Error)

// A replay skips any authentication inside the guard, so the credentials that passed it then stand in for it.
const mayReplay = (request: HttpServerRequest, keyed: Keyed, stored: StoredResponse | undefined): boolean =>
  keyed.authenticated || hasCredentials(request, keyed.key, stored?.credentials)

const otherCredentials: App = Effect.sync(() => toResponse(credentialsChanged))

const refusal = (error: IdempotencyError): App => Effect.map(refuse(error), toResponse)

const replay = (stored: StoredResponse): App => {
  if (stored.dropped) return notKept(stored, "could not be kept")
  if (stored.streamed === undefined) return Exit.succeed(restore(stored, stored))
  return Effect.matchEffect(recorded(stored.streamed), {
    onFailure: refusal,
    onSuccess: (body) => {
      if (body === undefined) return notKept(stored, "was a stream that broke off or was too long to keep")
      return Exit.succeed(body === "inFlight" ? toResponse(inFlight(1)) : restore(stored, body))
    }
  })
}

const notKept = ({ status }: StoredResponse, why: string): App =>
  Exit.succeed(toResponse(unavailable(`This request was processed and answered with ${status}, but the body ${why}.`)))
