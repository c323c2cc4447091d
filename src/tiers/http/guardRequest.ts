import * as HttpApp from "@effect/platform/HttpApp"
import { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import { type IdempotencyError, isIdempotencyError } from "../../Errors.js"
import { spaceOf } from "../../guard/Space.js"
import { guard } from "../../Idempotency.js"
import { andThen } from "../../internal/andThen.js"
import { credentialsOf, fingerprintOf } from "./fingerprint.js"
import { type App, FirstRun, released, type Respond } from "./FirstRun.js"
import { keepBody } from "./keepBody.js"
import type { Settings } from "./Options.js"
import { inFlight, refuse, toResponse, unavailable } from "./Problem.js"
import { keyHeader, parseKey } from "./protocol.js"
import { readBody } from "./readBody.js"
import { recorded } from "./Recording.js"
import { restore, type StoredResponse } from "./storedResponse.js"

/** What differs between the router's form and `HttpApi`'s. */
interface Route {
  readonly app: App
  readonly respond: Respond
  readonly required: boolean
  /** None guards every method. */
  readonly methods?: ReadonlySet<string>
}

/** The whole exchange: key, caller, body, and then the guard. */
export const guardRequest = (route: Route, settings: Settings): App => {
  const space = spaceOf("http", null)
  const { policy, principal } = settings

  const run = (
    fiber: Fiber.RuntimeFiber<unknown, unknown>,
    request: HttpServerRequest,
    key: string | undefined,
    fingerprint: string | undefined
  ): App => {
    const first = new FirstRun(request, settings, fiber.currentContext, key !== undefined)
    const handler = first.handler(route.app, route.respond, fiber.getFiberRef(HttpApp.currentPreResponseHandlers))
    return Effect.matchCauseEffect(guard({ space, policy, key, fingerprint }, handler), {
      onSuccess: (stored) => first.answer ?? replay(stored as StoredResponse),
      onFailure: (cause) => {
        const error = Cause.isFailType(cause) ? cause.error : undefined
        if (error === released) return first.answer!
        if (isStored(error)) return first.answer ?? replay(error)
        first.abandon()
        return isIdempotencyError(error) ? refusal(error) : Exit.failCause(cause)
      }
    })
  }

  return Effect.withFiberRuntime((fiber): App => {
    const request = Context.unsafeGet(fiber.currentContext, HttpServerRequest)
    if (route.methods?.has(request.method) === false) return route.app
    const given = parseKey(request.headers[keyHeader], route.required)
    if (typeof given === "object") return Exit.succeed(toResponse(given))
    if (given === undefined) {
      // A handler that counts on the guard's transaction needs it without a key too.
      if (typeof policy.transaction === "object") return run(fiber, request, undefined, undefined)
      space.metrics.keyless(1)
      return route.app
    }
    const named = principal?.(request)
    return andThen(Effect.isEffect(named) ? named : Exit.succeed(named), (caller): App => {
      const key = principal === null ? space.key(given) : space.keyFor(caller, given)
      if (typeof key === "object") return refusal(key)
      return andThen(readBody(request, settings.maxBodyBytes), (body): App => {
        if (!Buffer.isBuffer(body)) return Exit.succeed(toResponse(body))
        keepBody(request, body)
        // A hang-up interrupts this fiber. The handler has one of its own, which `maxRun` and shutdown still stop.
        return andThen(fingerprintOf(request, body), (print) =>
          Effect.uninterruptible(run(fiber, request, key, credentialsOf(request, principal !== null) + print))
        )
      })
    })
  })
}

const isStored = (error: unknown): error is StoredResponse =>
  typeof error === "object" && error !== null && !(error instanceof Error)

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
