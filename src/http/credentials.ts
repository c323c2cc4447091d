// A replay skips any authentication inside the guard. So a retry must show the credentials that passed it the first time.
import { hash } from "node:crypto"
import type { Headers } from "./Exchange.js"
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

/** The values of each credential: a header under its name, and a cookie under `cookie:<name>`. */
const credentialsIn = (headers: Headers): Map<string, Array<string>> => {
  const found = new Map<string, Array<string>>()
  for (const name in headers) {
    if (credential.test(name) && !noCredential.test(name)) found.set(name, [headers[name]!])
  }
  // Cookie parsers drop repeated and nameless cookies, which the application's own parser may read.
  for (const pair of headers["cookie"]?.split(";") ?? []) {
    const cookie = pair.trim()
    if (cookie === "" || noCredentialCookie.test(cookie)) continue
    const name = `cookie:${cookie.slice(0, Math.max(0, cookie.indexOf("=")))}`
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
export const storeCredentials = (headers: Headers, key: string): StoredCredentials => {
  const found = credentialsIn(headers)
  const names = [...found.keys()]
  return names.length === 0 ? undefined : { names, digest: digestOf(key, names, found) }
}

/** Whether a retry has every credential of the first request. It may have more. */
export const hasCredentials = (headers: Headers, key: string, first?: StoredCredentials): boolean =>
  first === undefined || first.digest === digestOf(key, first.names, credentialsIn(headers))

const anonymous = "anonymous "

/** A stored fingerprint starts by saying that `Authorization` was absent, was present, or had just this value. */
export const prefixOf = ({ authorization }: Headers, mayBeRenewed: boolean): string => {
  if (authorization === undefined) return anonymous
  return mayBeRenewed ? "" : `${hash("sha256", authorization, "base64url")} `
}

/** The prefixes of the other records that a request may replay. One that is authenticated already may replay any. */
export const acceptedPrefixes = (headers: Headers, isAuthenticated: boolean): Array<string> =>
  isAuthenticated ? [anonymous, "", prefixOf(headers, false)] : [anonymous]
