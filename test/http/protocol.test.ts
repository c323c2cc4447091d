import { HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Effect, Option, Stream } from "effect"
import { downstreamKey, Storage } from "effect-idempotency"
import * as HttpTier from "effect-idempotency/http"
import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it, vi } from "vitest"
import { created, Declined, freshStore, gate, patient, setups, start, User } from "./harness.js"

describe.each(setups)("$name", (setup) => {
  it("replays status, bytes and headers, without cookies or hop-by-hop headers", async () => {
    const headers = { location: "/charges/1", "set-cookie": "b=2", connection: "X-Hop", "x-hop": "1" }
    const app = await start(setup, (run) =>
      created(run).pipe(HttpServerResponse.setHeaders(headers), HttpServerResponse.unsafeSetCookie("a", "1"))
    )
    const first = await app.send()
    expect(first).toMatchObject({ status: 201, text: '{"run":1}', replayed: false, headers: { "x-hop": "1" } })
    expect(first.headers["set-cookie"]).toBeDefined()
    const again = await app.send({ key: '"k"' })
    expect(again).toMatchObject({ status: 201, text: '{"run":1}', replayed: true })
    expect(again.headers).toMatchObject({ location: "/charges/1", "content-type": "application/json" })
    expect(again.headers["set-cookie"] ?? again.headers["x-hop"]).toBeUndefined()
    expect(app.runs()).toBe(1)
  })

  it("keeps a response for 24 hours, under its key and caller", async () => {
    const app = await start(setup, created, { layer: (await freshStore(setup.storage))({ retention: "1 minute" }) })
    await app.send({ key: "a:b" })
    const entry = Option.getOrThrow(await app.store.runPromise(Storage.inspect("idempotency:http:shop:a%3Ab:alice")))
    expect((entry.expiresAt - entry.since) / 3_600_000).toBeCloseTo(24, 1)
  })

  it("runs again once the retention has passed", async () => {
    const app = await start(setup, created, { retention: "50 millis" })
    await app.send()
    await vi.waitUntil(async () => (await app.send()).text === '{"run":2}', patient)
  })

  it("guards POST and PATCH, and neither PUT nor a request without a key", async () => {
    const app = await start(setup)
    for (const request of [{ key: null }, { key: null }, { method: "PUT" }, { method: "PUT" }]) await app.send(request)
    expect([app.runs(), await app.records()]).toEqual([4, []])
    await app.send({ method: "PATCH" })
    expect(await app.send({ method: "PATCH" })).toMatchObject({ text: '{"run":5}', replayed: true })
  })

  it("refuses a missing or bad key and a large body, and runs and stores nothing", async () => {
    const app = await start(setup, created, { required: true, maxBodyBytes: 100 })
    const refusals = [
      [{ key: null }, 400, "missing-key", "needs an Idempotency-Key"],
      [{ key: "" }, 400, "invalid-key", "is empty"],
      [{ key: '""' }, 400, "invalid-key", "is empty"],
      [{ key: '"<script>' }, 400, "invalid-key", "not a Structured Field String"],
      [{ key: "a, b" }, 400, "invalid-key", "is repeated"],
      [{ key: '"a", "a"' }, 400, "invalid-key", "is repeated"],
      [{ key: "é" }, 400, "invalid-key", "not printable ASCII"],
      [{ key: "k".repeat(256) }, 400, "invalid-key", "longer than 255"],
      [{ body: "x".repeat(101) }, 413, "body-too-large", "100 bytes"],
      [{ body: new Blob([Buffer.alloc(300_000)]).stream() }, 413, "body-too-large", "100 bytes"]
    ]
    for (const [request, status, reason, cause] of refusals) {
      const response = await app.send(request)
      expect(response).toMatchObject({ status, reason, problem: { status, detail: expect.stringContaining(cause) } })
      expect(response.text).not.toContain("<script>")
    }
    expect([app.runs(), await app.records()]).toEqual([0, []])
    expect((await app.send({ key: "k".repeat(255), body: "x".repeat(100) })).status).toBe(201)
  })

  it("gives two callers with one key a run and a response each", async () => {
    const app = await start(setup, () => Effect.map(User, HttpServerResponse.text))
    const texts = []
    for (const user of ["alice", "bob", "alice", "bob"]) texts.push((await app.send({ user })).text)
    expect([texts, app.runs()]).toEqual([["alice", "bob", "alice", "bob"], 2])
    await app.send({ key: "k:a", user: "b" })
    expect((await app.send({ key: "k", user: "a:b" })).text).toBe("a:b")
  })

  it("keeps two applications on one store apart", async () => {
    const worker = await freshStore(setup.storage)
    const texts = []
    for (const principal of [User, null]) {
      for (const name of ["shop", "billing", null, "shop"]) {
        const answer = () => HttpServerResponse.stream(Stream.make(Buffer.from(`${name} ${texts.length}`)))
        const app = await start(setup, answer, { name, principal, layer: worker() })
        texts.push((await app.send()).text)
      }
    }
    expect(texts).toEqual(["shop 0", "billing 1", "null 2", "shop 0", "shop 4", "billing 5", "null 6", "shop 4"])
  })

  it.each([307, 308])("pays once for a client that follows %i with its key, and then replays", async (status) => {
    let payments = 0
    const app = await start(setup, () =>
      Effect.map(HttpServerRequest.HttpServerRequest, ({ url }) =>
        url.endsWith("/refund") ? created(++payments) : HttpServerResponse.redirect("/refund", { status })
      )
    )
    const follow = async () => app.send({ path: (await app.send()).headers.location })
    expect(await follow()).toMatchObject({ text: '{"run":1}', replayed: false })
    expect(await follow()).toMatchObject({ text: '{"run":1}', replayed: true })
    expect((await app.send({ body: "2" })).reason).toBe("key-reused")
  })

  it("does not store a status that asks for the request again", async () => {
    let status = 0
    const app = await start(setup, () => HttpServerResponse.empty({ status }))
    const resend = [301, 307, 308, 401, 405, 411, 412, 413, 414, 415, 417, 425, 426, 428, 431, 505, 511]
    // Over a socket, fetch handles 407 and 421 itself.
    if (setup.web) resend.push(407, 421)
    for (status of [...resend, 302, 303, 404]) {
      await app.send({ key: `k${status}` })
      expect(await app.send({ key: `k${status}` })).toMatchObject({ status, replayed: !resend.includes(status) })
    }
  })

  it("stores what releaseOn says to, but never a redirect that the client follows with its key", async () => {
    let status = 0
    const app = await start(setup, () => HttpServerResponse.empty({ status }), { releaseOn: () => false })
    for (status of [301, 307, 308, 412, 500]) {
      await app.send({ key: `k${status}` })
      expect(await app.send({ key: `k${status}` })).toMatchObject({ status, replayed: status >= 400 })
    }
  })

  it("replays nothing to a caller who is not authenticated, or has no name", async () => {
    const app = await start(setup)
    await app.send()
    expect(await app.send({ user: null })).toMatchObject({ status: 401, replayed: false })
    expect(await app.send({ user: "" })).toMatchObject({ status: 500, reason: "no-principal" })
    expect(app.logs.join()).toContain("The principal is empty. Authentication must run before the guard")
    expect(app.runs()).toBe(1)
  })

  it("answers 409 in flight, and 422 to another request during the first run and after it", async () => {
    const stop = gate()
    const app = await start(setup, (run) => Effect.as(stop.pass, created(run)))
    const others = [{ body: '{"amount":2}' }, { path: "/refund" }, { path: "/charge?a=1" }, { method: "PATCH" }]
    const first = app.send()
    await stop.reached
    const duplicate = await app.send()
    expect(duplicate).toMatchObject({ status: 409, reason: "in-flight" })
    expect(duplicate.headers["retry-after"]).toMatch(/^[1-9]\d*$/)
    for (const other of others) expect(await app.send(other)).toMatchObject({ status: 422, reason: "key-reused" })
    stop.open()
    expect((await first).status).toBe(201)
    for (const other of others) expect(await app.send(other)).toMatchObject({ status: 422, reason: "key-reused" })
    expect([(await app.send()).replayed, app.runs()]).toEqual([true, 1])
  })

  it("runs once for 40 requests at once at two servers", async () => {
    const worker = await freshStore(setup.storage)
    const handler = (run) => Effect.delay(created(run), "20 millis")
    const options = { wait: "1 minute" }
    const apps = [
      await start(setup, handler, { ...options, layer: worker() }),
      await start(setup, handler, { ...options, layer: worker() })
    ]
    const responses = await Promise.all(Array.from({ length: 40 }, (_, index) => apps[index % 2].send()))
    expect(new Set(responses.map(({ text }) => text))).toEqual(new Set(['{"run":1}']))
    expect(responses.filter(({ replayed }) => !replayed)).toHaveLength(1)
    expect(apps[0].runs() + apps[1].runs()).toBe(1)
  })

  it("releases on 5xx, 401, 403, 408, 409, 425 and 429, and stores the rest", async () => {
    let status = 0
    const app = await start(setup, () => HttpServerResponse.empty({ status }))
    const released = [500, 502, 503, 401, 403, 408, 409, 425, 429]
    for (status of [...released, 200, 204, 303, 400, 402, 404, 422]) {
      await app.send({ key: `k${status}` })
      expect(await app.send({ key: `k${status}` })).toMatchObject({ status, replayed: !released.includes(status) })
    }
    expect(app.runs()).toBe(25)
  })

  it("lets releaseOn decide", async () => {
    const releaseOn = (status) => status === 404 || (status !== 500 && HttpTier.isTransient(status))
    const app = await start(setup, (run) => HttpServerResponse.empty({ status: run === 1 ? 404 : 500 }), { releaseOn })
    expect([(await app.send()).status, (await app.send()).status]).toEqual([404, 500])
    expect([(await app.send()).replayed, app.runs()]).toEqual([true, 2])
  })

  it("runs again after a failure or a defect, and replays a declared error", async () => {
    const ends = [Effect.fail("down"), Effect.die("bug"), new Declined({ run: 3 })]
    const app = await start(setup, (run) => ends[run - 1])
    expect([(await app.send()).status, (await app.send()).status]).toEqual([500, 500])
    const declined = await app.send()
    expect([declined.status, JSON.parse(declined.text)]).toEqual([402, { _tag: "Declined", run: 3 }])
    expect(await app.send()).toMatchObject({ status: 402, text: declined.text, replayed: true })
    expect(app.runs()).toBe(3)
  })

  it("finishes long after a hang-up: 409, then the replay", async () => {
    const stop = gate()
    const app = await start(setup, (run) => Effect.as(stop.pass, created(run)), { grace: "1 millis" })
    const client = new AbortController()
    const request = { signal: client.signal }
    app.send(request).catch(() => {})
    await stop.reached
    client.abort()
    await sleep(100)
    expect((await app.send()).status).toBe(409)
    stop.open()
    expect(await app.settled()).toMatchObject({ text: '{"run":1}', replayed: true })
  })

  it("keeps the handler's own timeouts, and gives it downstreamKey", async () => {
    const keys = []
    const app = await start(setup, () =>
      Effect.tap(downstreamKey, (key) => keys.push(key)).pipe(Effect.zipRight(Effect.timeout(Effect.never, "1 millis")))
    )
    expect([(await app.send()).status, (await app.send()).status]).toEqual([500, 500])
    expect(keys).toEqual([expect.stringMatching(/^[0-9a-f]{32}$/), keys[0]])
  })

  it("stops a handler at maxRun with 503, and lets the retry run", async () => {
    const app = await start(setup, (run) => (run === 1 ? Effect.never : created(run)), { maxRun: "300 millis" })
    expect(await app.send()).toMatchObject({ status: 503, reason: "claim-lost", headers: { "retry-after": "1" } })
    expect((await app.settled()).status).toBe(201)
  })

  it("stops a handler when the Storage Layer closes, after its grace, and then answers 503", async () => {
    const stop = gate()
    const app = await start(setup, (run) => Effect.as(stop.pass, created(run)), { grace: "20 millis" })
    const first = app.send()
    await stop.reached
    await app.store.dispose()
    expect(await first).toMatchObject({ status: 503, reason: "claim-lost" })
    const refused = await app.send({ key: "other" })
    expect(refused).toMatchObject({ status: 503, reason: "storage-unavailable", headers: { "retry-after": "1" } })
    expect(app.runs()).toBe(1)
  })
})

it.each([
  [{ principal: null }, /name is missing.*or pass null/],
  [{ name: "", principal: null }, /name is empty/],
  [{ name: "body", principal: null }, /name cannot be "body"/],
  [{ name: "shop", principal: null, authenticatedOutside: "no" }, /authenticatedOutside must be true or false/],
  [{ name: "shop" }, /principal must name/],
  [{ name: "shop", principal: "alice" }, /principal must name/],
  [{ name: "shop", principal: null, retention: 300 }, /retention must be a Duration/],
  [{ name: "shop", principal: null, maxBodyBytes: 0 }, /maxBodyBytes must be/],
  [{ name: "shop", principal: null, methods: [] }, /methods must list/],
  [{ name: "shop", principal: null, methods: "POST" }, /methods must list/],
  [{ name: "shop", principal: null, releaseOn: [500] }, /releaseOn must be a function/]
])("refuses the options %j at once", (options, message) => {
  expect(() => HttpTier.withIdempotency(created(1), options)).toThrow(message)
})
