import { HttpRouter, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Context, Effect, Layer, Option, Stream } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { describe, expect, it } from "vitest"
import { created, Declined, inMemory, setups, start, User } from "./harness.js"

const Request = HttpServerRequest.HttpServerRequest
class Tenant extends Context.Tag("Tenant")<Tenant, string>() {}

// Nothing outside the guard looks at the request: authentication is left to the handler.
const open = { auth: Effect.succeed("alice"), principal: null }
const sending = (headers, key = "k") => ({ key, user: null, headers })
const refused = {
  status: 422,
  replayed: false,
  reason: "credentials-changed",
  problem: { detail: expect.stringContaining("other credentials") }
}

describe.each(setups)("$name", (setup) => {
  it("replays no kind of response to a retry with a wrong or absent cookie", async () => {
    const kinds = {
      plain: [HttpServerResponse.text("secret"), 200],
      empty: [HttpServerResponse.redirect("/secret", { status: 303 }), 303],
      streamed: [HttpServerResponse.stream(Stream.make(Buffer.from("secret"))), 200],
      dropped: [HttpServerResponse.text("secret".repeat(1000)), 410],
      error: [new Declined({ run: 1 }), 402]
    }
    const handler = () => Effect.flatMap(Request, ({ headers }) => kinds[headers["idempotency-key"]][0])
    const app = await start(setup, handler, { ...open, maxResultBytes: 1000 })
    for (const [key, [, status]] of Object.entries(kinds)) {
      await app.send(sending({ cookie: "sid=right" }, key))
      expect(await app.send(sending({ cookie: "sid=wrong" }, key)), key).toMatchObject(refused)
      expect(await app.send(sending({}, key)), key).toMatchObject(refused)
      expect((await app.settled(sending({ cookie: "sid=right" }, key))).status, key).toBe(status)
    }
    expect(app.runs()).toBe(5)
  })
})

describe.each(inMemory)("$name", (setup) => {
  it.each([null, () => "tenant"])(
    "needs each header that carries a credential, with principal %s",
    async (principal) => {
      const app = await start(setup, created, { ...open, principal })
      const names = `authorization proxy-authorization authentication x-api-key apikey api_key x-goog-api-key x-auth-token
      x-access-token private-token x-amz-security-token ocp-apim-subscription-key x-functions-key x-session-id
      x-client-secret x-hub-signature-256 x-shopify-hmac-sha256 cf-access-jwt-assertion x-forwarded-client-cert
      x-forwarded-user x-password x-csrf-token x-passcode x-pwd x-access-code x-login x-forwarded-email x-api-sign x_sig
      x-pin x-backtrace-api-key sec-token`
      for (const name of names.split(/\s+/)) {
        await app.send(sending({ [name]: "right" }, name))
        expect(await app.send(sending({ [name]: "wrong" }, name)), name).toMatchObject(refused)
        expect(await app.send(sending({}, name)), name).toMatchObject(refused)
        expect((await app.send(sending({ [name]: "right" }, name))).replayed, name).toBe(true)
      }
    }
  )

  it("compares cookies by name, repeated and nameless ones too, and lets a retry add credentials", async () => {
    const app = await start(setup, created, open)
    await app.send(sending({ cookie: "a=1; b=2; b=3; bare" }))
    for (const cookie of ["a=1; b=2; bare", "a=1; b=2; b=4; bare", "a=1; b=2; b=3; other", "b=2; b=3; bare"]) {
      expect(await app.send(sending({ cookie })), cookie).toMatchObject(refused)
    }
    const more = { cookie: "new=1;bare;b=2;b=3;a=1", "x-api-key": "new", authorization: "Bearer new" }
    expect((await app.send(sending(more))).replayed).toBe(true)
  })

  it("ignores the cookies of load balancers and analytics, but no others like them", async () => {
    const app = await start(setup, created, open)
    const jar = (value: string, ...names: Array<string>) => names.map((name) => `${name}=${value}`).join("; ")
    const changing = ["AWSALB", "AWSALBCORS", "AWSALBTG", "AWSALBAPP-0", "__cf_bm", "_ga", "_ga_AB12", "_gat", "_dd_s"]
    await app.send(sending({ cookie: `sid=1; ${jar("1", ...changing)}` }))
    expect((await app.send(sending({ cookie: `sid=1; ${jar("2", ...changing)}` }))).replayed).toBe(true)
    for (const name of ["AWSELBAuthSessionCookie-0", "_game_session", "_gateway", "my_ga"]) {
      await app.send(sending({ cookie: jar("1", name) }, name))
      expect(await app.send(sending({ cookie: jar("2", name) }, name)), name).toMatchObject(refused)
    }
  })

  it("ignores request ids, tracing headers, a host's own headers and the key's own spelling", async () => {
    const app = await start(setup, created, open)
    const names = `x-request-id x-correlation-id traceparent tracestate baggage x-amzn-trace-id x-b3-spanid sentry-trace
      x-trace-token x-idempotency-key user-agent x-forwarded-for date sec-fetch-user postman-token
      x-vercel-proxy-signature x-vercel-proxy-signature-ts x-vercel-oidc-token x-appengine-api-ticket x-appengine-user-ip
      x-ssl-session-id`
    const attempt = (value: string) => Object.fromEntries(names.split(/\s+/).map((name) => [name, value]))
    await app.send(sending({ ...attempt("1"), cookie: "sid=1" }))
    expect((await app.send(sending({ ...attempt("2"), cookie: "sid=1" }, '"k"'))).replayed).toBe(true)
  })

  const fromRequest = Effect.map(Request, ({ method }) => method)
  it.each([
    ["a service from authentication", User, true],
    ["a part of that service", Effect.map(User, (user) => user.toUpperCase()), true],
    ["that service and one of the application's", Effect.zipWith(Tenant, User, (a, b) => a + b), true],
    ["a constant", Effect.succeed("x"), false],
    ["a service of the application's", Tenant, false],
    ["an Effect that reads the request", fromRequest, false],
    ["an Effect that reads it in a span", Effect.zipRight(User, Effect.withSpan(fromRequest, "read")), false],
    ["a path parameter", Effect.as(HttpRouter.params, "x"), false],
    ["a function of the request", ({ method }) => Effect.succeed(method), false]
  ])("lets a renewed token replay only if authentication named the caller: %s", async (_, principal, replayed) => {
    const layer = Layer.merge(MemoryStorage.layer(), Layer.succeed(Tenant, "north"))
    const app = await start(setup, created, { ...open, principal, layer })
    await app.send(sending({ authorization: "Bearer 1", cookie: "sid=1" }))
    expect(await app.send(sending({ authorization: "Bearer 2", cookie: "sid=2" }))).toMatchObject(
      replayed ? { status: 201, replayed } : refused
    )
  })

  it.each([null, () => "tenant"])("lets credentials change behind a gateway, with principal %s", async (principal) => {
    const app = await start(setup, created, { ...open, principal, authenticatedOutside: true })
    await app.send(sending({ authorization: "Bearer 1", cookie: "sid=1" }))
    for (const headers of [{ authorization: "Bearer 2", cookie: "sid=2" }, {}]) {
      expect((await app.send(sending(headers))).replayed).toBe(true)
      expect((await app.send({ ...sending(headers), body: "2" })).reason).toBe("key-reused")
    }
  })

  it("replays no redirect to a retry with another cookie", async () => {
    const moved = HttpServerResponse.redirect("/refund", { status: 308 })
    const app = await start(setup, (run) => (run === 1 ? moved : created(run)), open)
    const request = sending({ cookie: "sid=right" })
    for (const path of ["/charge", "/refund"]) await app.send({ ...request, path })
    expect(await app.send(sending({ cookie: "sid=wrong" }))).toMatchObject(refused)
    expect(await app.send(request)).toMatchObject({ status: 308, replayed: true })
  })

  it("stores no credential, and no digest that two keys share", async () => {
    const app = await start(setup, created, open)
    for (const key of ["a", "b"]) await app.send(sending({ cookie: "sid=hunter2" }, key))
    const entries = await app.store.runPromise(Effect.forEach(await app.records(), Storage.inspect))
    const [a, b] = entries.map((entry) => Option.getOrThrow(entry).outcome.value.credentials)
    expect([a.names, a.digest === b.digest]).toEqual([["cookie:sid"], false])
    expect(JSON.stringify(entries)).not.toContain("hunter2")
  })
})
