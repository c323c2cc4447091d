// Every way in which a request is refused, as an RFC 9457 problem.
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { IdempotencyError } from "../core/Errors.js"
import type { PlainResponse } from "./Exchange.js"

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

/** What a problem says, and for how many seconds the client should hold off. Cheaper to make than an Error. */
export interface Refusal {
  readonly reason: Reason
  readonly detail: string
  readonly retryAfter?: number | undefined
}

export const refusal = (reason: Reason, detail: string): Refusal => ({ reason, detail })
const retrySoon = (reason: Reason, detail: string): Refusal => ({ reason, detail, retryAfter: 1 })

type ProblemBody = Readonly<{ type: string; title: string; status: number; detail: string }>

export const toBody = ({ detail, reason }: Refusal): ProblemBody => ({
  type: typePrefix + reason,
  ...kinds[reason],
  detail
})

export const toResponse = (refused: Refusal): PlainResponse => {
  const retry = refused.retryAfter === undefined ? undefined : { "retry-after": String(refused.retryAfter) }
  const body = Buffer.from(JSON.stringify(toBody(refused)))
  return { status: kinds[refused.reason].status, headers: { ...retry, "content-type": problemJson }, body }
}

/** Whether a response is one of these problems, from this server or passed on from another. */
export const isProblem = ({ body, headers }: PlainResponse): boolean =>
  headers["content-type"] === problemJson && body instanceof Uint8Array && Buffer.from(body).includes(typePrefix)

const notFinished = "The first request with this key has not finished. Send this one again after Retry-After."
const keyReused =
  "This key was first sent with another body, query, path or method. Send a new request under a new key. If none of those changed, the credentials may have."
const otherCredentials =
  "This key was first sent with other credentials: a cookie, Authorization, an API key or a token is missing or has changed. Retry with the same credentials. Under a new key the request would run again."

export const credentialsChanged: Refusal = refusal("credentials-changed", otherCredentials)

export const inFlight = (retryAfter: number): Refusal => ({ reason: "in-flight", detail: notFinished, retryAfter })

export const unavailable = (why: string): Refusal =>
  refusal("response-unavailable", `${why} It will not run again under this key. Look the result up at its source.`)

const refusalOf = (error: IdempotencyError): Refusal => {
  switch (error._tag) {
    case "InFlight":
      return inFlight(Math.ceil(Duration.toSeconds(error.retryAfter)))
    case "KeyReused":
      return refusal("key-reused", keyReused)
    case "ResultUnavailable":
      return error.reason === "notStored"
        ? unavailable("This request was processed, but its response was too large to keep, or could not be encoded.")
        : unavailable("This request was seen before, but this server cannot read its record.")
    case "StorageError":
      return retrySoon("storage-unavailable", "Storage did not answer. Retry with the same key.")
    case "ClaimLost":
      return retrySoon("claim-lost", "This request started, but was stopped or overtaken. Retry with the same key.")
    case "InvalidKey":
      return error.part === "key"
        ? refusal("invalid-key", `The key ${error.problem}.`)
        : refusal("no-principal", "The server could not tell whose request this is, so it did not run it.")
  }
}

/** What the client is told of a guard's error. The server's own faults are logged, as the response hides their cause. */
export const explain = (error: IdempotencyError): Effect.Effect<Refusal> => {
  const refused = refusalOf(error)
  if (kinds[refused.reason].status < 500) return Effect.succeed(refused)
  if (error._tag !== "InvalidKey") return Effect.as(Effect.logError(error.message), refused)
  return Effect.as(Effect.logError(`The principal ${error.problem}. Authentication must run before the guard`), refused)
}
