import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import { hash } from "node:crypto"
import type { Refusal } from "./Problem.js"
import type { StoredCredentials } from "./storedResponse.js"

const anyOf = (...patterns: Array<RegExp>): RegExp => new RegExp(patterns.map(({ source }) => source).join("|"))

const credential = anyOf(
  /auth|key|token|secret|sess|pass|pwd|credential|signature|hmac|jwt|bearer|assertion|cert|otp|ticket|access/,
  /principal|identity|oidc|user|login|email/,
  /(^|[-_])(sig|sign|sid|pin)($|[-_])/
)

// These match the above by chance, and may differ in each attempt.
const noCredential = anyOf(
  /idempoten|(^|[-_])trac(e|ing)|correlation|request[-_]?id|user-agent|^sec-(fetch|ch|websocket)-|^:/,
  // Postman, Vercel, App Engine and TLS proxies add these to every request.
  /^postman-token$|^x-vercel-(proxy-signature|oidc-token)|^x-appengine-(api-ticket|user-ip)$|(ssl|tls)-session-id$/
)

// AWS's load balancer, Cloudflare, Google Analytics and Datadog rewrite these while a page is open.
const noCredentialCookie = /^(AWSALB(TG)?(CORS)?|AWSALBAPP-\d+|__cf_bm|_gat?(_[\w-]+)?|_dd_s)=/

const cookiePrefix = "cookie:"

/** The values of each credential: a header under its name, and a cookie under `cookie:<name>`. */
const credentialsIn = ({ headers }: HttpServerRequest): Map<string, Array<string>> => {
  const found = new Map<string, Array<string>>()
  for (const name in headers) {
    if (credential.test(name) && !noCredential.test(name)) found.set(name, [headers[name]!])
  }
  // Not `request.cookies`, which drops repeated and nameless cookies that the application's own parser may read.
  for (const pair of headers["cookie"]?.split(";") ?? []) {
    const cookie = pair.trim()
    if (cookie === "" || noCredentialCookie.test(cookie)) continue
    const name = cookiePrefix + cookie.slice(0, Math.max(0, cookie.indexOf("=")))
    const values = found.get(name) ?? []
    values.push(cookie)
    found.set(name, values)
  }
  return found
}

// Salted with the key, so that two records do not show that they share a caller. It is stored, so it can never change.
const digestOf = (key: string, names: ReadonlyArray<string>, found: Map<string, Array<string>>): string =>
  hash("sha256", JSON.stringify([key, ...names.map((name) => found.get(name))]), "base64url")

/** What a retry must show to get this request's response; nothing if it has no credentials. */
export const storeCredentials = (request: HttpServerRequest, key: string): StoredCredentials | undefined => {
  const found = credentialsIn(request)
  const names = [...found.keys()]
  return names.length === 0 ? undefined : { names, digest: digestOf(key, names, found) }
}

/** Whether a retry has every credential of the first request. It may have more. */
export const hasCredentials = (request: HttpServerRequest, key: string, first?: StoredCredentials): boolean =>
  first === undefined || first.digest === digestOf(key, first.names, credentialsIn(request))

export const credentialsChanged: Refusal = {
  reason: "credentials-changed",
  detail:
    "This key was first sent with other credentials: a cookie, Authorization, an API key or a token is missing or has changed. Retry with the same credentials. Under a new key the request would run again."
}
