import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import { andThen } from "../compat/andThen.js"
import { type IdempotencyError, isIdempotencyError, type KeyReused } from "../core/Errors.js"
import { digestOf } from "../core/fingerprint.js"
import { currentCall } from "../guard/Call.js"
import { hasInnerFailure } from "../guard/innerFailures.js"
import { limitsOf } from "../guard/policy.js"
import { guard } from "../Idempotency.js"
import * as Storage from "../Storage.js"
import { acceptedPrefixes, hasCredentials, prefixOf, storeCredentials } from "./credentials.js"
import type { AppEffect, Exchange, Identity, PlainResponse } from "./Exchange.js"
import { findBody, findRedirect, record, type Recording, saveRedirect } from "./extraRecords.js"
import { fingerprintOf } from "./fingerprint/fingerprint.js"
import type { Settings } from "./Options.js"
import { credentialsChanged, explain, inFlight, isProblem, type Refusal, toResponse, unavailable } from "./problems.js"
import { readBody } from "./readBody.js"
import { keyHeader, parseKey } from "./rules.js"
import {
  isStoredResponse,
  type KeptBody,
  restore,
  store,
  storeBody,
  StoredResponse,
  valueIn
} from "./storedResponse.js"

/** It needs a Storage, and a Scope that stays open until a streamed body has been sent. */
type Answer = AppEffect<PlainResponse>

/**
 * The `Idempotency-Key` protocol: the answer to a request, or nothing if the application should run unguarded. The first
 * caller gets the application's own response, with another `body` if that is a stream. Call it once for each request.
 */
export const guardRequest = (exchange: Exchange, settings: Settings): Answer | undefined => {
  const { headers, method } = exchange.request
  if (settings.methods?.has(method) === false) return undefined
  const key = parseKey(headers[keyHeader], settings.required)
  if (key !== undefined) return typeof key === "string" ? identify(exchange, settings, key) : refuse(key)
  // A handler that counts on the guard's transaction needs it without a key too.
  if (typeof settings.policy.transaction === "object") return claim(exchange, settings, undefined)
  settings.namespace.metrics.keyless(1)
  return undefined
}

/** Names the caller, reads the body, takes the fingerprint, and then claims the key. */
const identify = (exchange: Exchange, settings: Settings, given: string): Answer =>
  andThen(exchange.caller(), (caller) => {
    const { request } = exchange
    const { hasPrincipal, maxBodyBytes, namespace } = settings
    const key = hasPrincipal ? namespace.keyFor(caller.principal, given)! : namespace.key(given)!
    if (typeof key === "object") return refuseFor(key)
    return andThen(readBody(request, Math.min(maxBodyBytes, exchange.maxBodyBytes ?? Infinity)), (body) => {
      if (!Buffer.isBuffer(body)) return refuse(body)
      exchange.keepBody?.(body)
      const isAuthenticated = caller.isAuthenticated || settings.authenticatedOutside
      const prefix = prefixOf(request.headers, hasPrincipal || isAuthenticated)
      // A hang-up interrupts this fiber. The handler has one of its own, which `maxRun` and shutdown still stop.
      return andThen(fingerprintOf(request, body), (fingerprint) =>
        Effect.uninterruptible(claim(exchange, settings, { key, prefix, fingerprint, isAuthenticated }))
      )
    })
  })

/** A request inside the guard. The guard sees only what to store, so a first run leaves the rest here. */
interface Attempt {
  readonly exchange: Exchange
  readonly settings: Settings
  readonly identity: Identity | undefined
  /** The request's services, without the guard's transaction. */
  readonly context: Context.Context<unknown>
  /** The first caller's answer. */
  answer?: Answer
  redirect?: StoredResponse
  recording?: Recording
}

// The guard releases the key for any failure that is not a stored response.
const released = Symbol("released")
const release = Exit.fail(released)

/** Runs the application if the key is free, and otherwise answers from the key's record. */
const claim = (exchange: Exchange, settings: Settings, identity: Identity | undefined): Answer =>
  Effect.withFiberRuntime((fiber) => {
    const attempt: Attempt = { exchange, settings, identity, context: fiber.currentContext as Context.Context<unknown> }
    const onStored = (stored: StoredResponse): Answer =>
      attempt.answer ?? (mayReplay(attempt, stored) ? replay(stored) : refuse(credentialsChanged))
    const onFailure = (cause: Cause.Cause<unknown>): Answer => {
      const error = Cause.isFailType(cause) ? cause.error : undefined
      if (error === released) {
        const { answer, redirect } = attempt
        if (identity === undefined || redirect === undefined) return answer!
        return Effect.zipRight(saveRedirect(identity, redirect, settings.policy), answer!)
      }
      if (isStoredResponse(error)) return onStored(error)
      attempt.recording?.abandon()
      if (!isIdempotencyError(error)) return Exit.failCause(cause)
      return error._tag === "KeyReused" ? afterMismatch(attempt, identity!, error) : refuseFor(error)
    }
    const fingerprint = identity && identity.prefix + identity.fingerprint
    const input = { namespace: settings.namespace, policy: settings.policy, key: identity?.key, fingerprint }
    const guarded = guard(() => input, firstRun(attempt)) as AppEffect<StoredResponse>
    return Effect.matchCauseEffect(guarded, { onSuccess: onStored, onFailure })
  })

/** The guard's handler. It runs the application, and ends with the response to store or with `release`. */
const firstRun = (attempt: Attempt): AppEffect<StoredResponse> =>
  Effect.withFiberRuntime((fiber) => {
    const { finish = Exit.succeed, respond = Exit.failCause, run } = attempt.exchange
    const onSuccess = (response: PlainResponse): AppEffect<StoredResponse> =>
      andThen(finish(response), (final) => {
        attempt.answer = Exit.succeed(final)
        const innerGuardFailed = final.status >= 400 && hasInnerFailure(fiber.getFiberRef(currentCall))
        return innerGuardFailed || releases(attempt, final) ? release : keep(attempt, final)
      })
    const onFailure = (cause: Cause.Cause<unknown>): AppEffect<never> => {
      attempt.answer = Exit.failCause(cause)
      // An application can give an inner guard's error a response of its own, with any status.
      if ([...Cause.failures(cause)].some(isIdempotencyError)) return release
      return Effect.flatMap(Effect.exit(respond(cause)), (response) => {
        if (Exit.isFailure(response) || releases(attempt, response.value)) return release
        // It is stored as a final error, which undoes the writes of the guard's transaction.
        return Effect.flatMap(onSuccess(response.value), Exit.fail)
      })
    }
    return Effect.matchCauseEffect(run(), { onSuccess, onFailure })
  })

/** Whether a response frees the key: by its status, or as another guard's refusal, which may pass. Notes a redirect. */
const releases = (attempt: Attempt, response: PlainResponse): boolean => {
  const { status } = response
  if (!attempt.settings.releaseOn(status)) return status >= 400 && isProblem(response)
  if (status >= 300 && status < 400) attempt.redirect = toStored(attempt, response, {})
  return true
}

/** The stored form of a response. A streamed body gets a record of its own, and one that is too large is dropped. */
const keep = (attempt: Attempt, response: PlainResponse): AppEffect<StoredResponse> => {
  const { body } = response
  const { policy } = attempt.settings
  if (attempt.identity === undefined || body === undefined) return Exit.succeed(toStored(attempt, response, {}))
  const maxBytes = limitsOf(Context.unsafeGet(attempt.context, Storage.Storage), policy).maxResultBytes
  const length = body instanceof Uint8Array ? body.length : Number(response.headers["content-length"] ?? Infinity)
  if (length > maxBytes && length < Infinity) {
    const warning = `The response was not stored, because it is larger than maxResultBytes (${maxBytes}). Retries get 410`
    return Effect.as(Effect.logWarning(warning), toStored(attempt, response, { dropped: true }))
  }
  if (body instanceof Uint8Array) return Exit.succeed(toStored(attempt, response, storeBody(body)))
  // The recording outlives the guard's transaction, and must not hold on to it.
  return record(body, length, maxBytes, policy).pipe(
    Effect.mapInputContext((_inner: Context.Context<never>) => attempt.context),
    Effect.map((recording) => {
      attempt.recording = recording
      attempt.answer = Effect.map(recording.start, (stream) => ({ ...response, body: stream }))
      return toStored(attempt, response, { streamed: recording.id })
    }),
    Effect.uninterruptible
  )
}

const toStored = ({ exchange, identity }: Attempt, response: PlainResponse, body: KeptBody): StoredResponse => {
  const needsCredentials = identity?.isAuthenticated === false
  return store(response, body, needsCredentials ? storeCredentials(exchange.request.headers, identity.key) : undefined)
}

/** The key's record has another fingerprint. It is still a retry if only `Authorization` differs, or if it was redirected. */
const afterMismatch = (attempt: Attempt, identity: Identity, error: KeyReused): Answer =>
  Effect.gen(function* () {
    const { exchange, settings } = attempt
    const entry = Option.getOrUndefined(yield* Storage.inspect(identity.key))
    const prefix = acceptedPrefixes(exchange.request.headers, identity.isAuthenticated).find(
      (each) => each !== identity.prefix && digestOf(each + identity.fingerprint) === entry?.fingerprint
    )
    if (prefix !== undefined) return claim(exchange, settings, { ...identity, prefix })
    const redirect = yield* findRedirect(identity)
    if (!mayReplay(attempt, redirect ?? valueIn(StoredResponse, entry))) return refuse(credentialsChanged)
    return redirect === undefined ? refuseFor(error) : replay(redirect)
  }).pipe(Effect.matchEffect({ onFailure: refuseFor, onSuccess: (answer) => answer }))

const mayReplay = ({ exchange, identity }: Attempt, stored: StoredResponse | undefined): boolean =>
  identity!.isAuthenticated || hasCredentials(exchange.request.headers, identity!.key, stored?.credentials)

const replay = (stored: StoredResponse): Answer => {
  const notKept = (why: string): Answer =>
    refuse(unavailable(`This request was processed and answered with ${stored.status}, but the body ${why}.`))
  if (stored.dropped) return notKept("could not be kept")
  if (stored.streamed === undefined) return Exit.succeed(restore(stored, stored))
  return Effect.matchEffect(findBody(stored.streamed), {
    onFailure: refuseFor,
    onSuccess: (body) => {
      if (body === undefined) return notKept("was a stream that broke off or was too long to keep")
      return body === "inFlight" ? refuse(inFlight(1)) : Exit.succeed(restore(stored, body))
    }
  })
}

const refuse = (refusal: Refusal): Answer => Exit.succeed(toResponse(refusal))

const refuseFor = (error: IdempotencyError): Answer => Effect.flatMap(explain(error), refuse)
