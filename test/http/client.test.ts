import { FetchHttpClient, HttpBody, HttpClient } from "@effect/platform"
import { NodeHttpClient } from "@effect/platform-node"
import { Clock, Duration, Effect, Logger, Stream } from "effect"
import * as HttpTier from "effect-idempotency/http"
import { once } from "node:events"
import { createServer } from "node:http"
import { text } from "node:stream/consumers"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { start } from "./harness.js"

const reply =
  (status: number, headers = {}) =>
  (response) =>
    response.writeHead(status, { "content-length": 2, ...headers }).end("ok")
const drop = (response) => response.destroy()
const half = (response) => response.writeHead(201, { "content-length": 9 }).write("ha", () => response.destroy())

describe.each([
  ["fetch", FetchHttpClient.layer],
  ["node:http", NodeHttpClient.layer]
])("over %s", (_, layer) => {
  /** Runs `use` against a server that follows a script, and then repeats its last step. Pauses take no time. */
  const against = async (script, use) => {
    const keys: Array<string | undefined> = []
    const bodies: Array<string> = []
    const server = createServer(async (request, response) => {
      const step = script[Math.min(keys.push(request.headers["idempotency-key"]), script.length) - 1]
      bodies.push(await text(request))
      step(response)
    })
    await once(server.listen(0, "127.0.0.1"), "listening")
    onTestFinished(() => void server.close().closeAllConnections())
    let now = Date.parse("2030-01-01T00:00:00Z")
    const pauses: Array<number> = []
    const clock = Object.create(Clock.make(), {
      currentTimeMillis: { value: Effect.sync(() => now) },
      sleep: { value: (pause) => Effect.sync(() => void (now += pauses[pauses.push(Duration.toMillis(pause)) - 1])) }
    })
    const result = await Effect.flatMap(HttpClient.HttpClient, (client) =>
      use(client, `http://127.0.0.1:${server.address().port}`)
    ).pipe(Effect.merge, Effect.withClock(clock), Effect.provide(layer), Effect.runPromise)
    return { result, keys, bodies, pauses, distinct: new Set(keys).size }
  }
  const post =
    (options?, request = {}) =>
    (client, url) =>
      HttpTier.withRetries(client, options).post(url, { body: HttpBody.text("pay"), ...request })

  it("keeps one key and body through a lost connection, half a response, 409 and 503", async () => {
    const script = [drop, half, reply(409), reply(503), reply(201, { "set-cookie": ["a=1", "b=2"] })]
    const seen = await against(script, (client, url) =>
      Effect.flatMap(post()(client, url), (response) =>
        Effect.map(response.text, (body) => [response.status, body, Object.keys(response.cookies.cookies)])
      )
    )
    expect(seen).toMatchObject({ result: [201, "ok", ["a", "b"]], bodies: Array(5).fill("pay"), distinct: 1 })
    expect(seen.keys[0]).toMatch(/^"[0-9a-f-]{36}"$/)
    seen.pauses.forEach((pause, index) => expect(Math.abs(pause / 2 ** index - 75)).toBeLessThanOrEqual(25))
  })

  it("honours Retry-After as seconds or a date, and ignores nonsense", async () => {
    const after = (value: string) => reply(503, { "retry-after": value })
    const { pauses } = await against(
      [after("7"), after("Tue, 01 Jan 2030 00:00:10 GMT"), after("soon"), reply(201)],
      post()
    )
    expect(pauses).toEqual([7000, 3000, expect.closeTo(300, -3)])
  })

  it.each(["America/Los_Angeles", "Asia/Tokyo"])("reads each date form of Retry-After as GMT in %s", async (zone) => {
    vi.stubEnv("TZ", zone)
    onTestFinished(() => void vi.unstubAllEnvs())
    expect(new Date("2030-01-01").getTimezoneOffset()).not.toBe(0)
    const dates = ["Tue, 01 Jan 2030 00:00:10 GMT", "Tuesday, 01-Jan-30 00:00:21 GMT", "Tue Jan  1 00:00:33 2030"]
    const script = [...dates.map((date) => reply(503, { "retry-after": date })), reply(201)]
    expect((await against(script, post())).pauses).toEqual([10_000, 11_000, 12_000])
  })

  it.each([408, 425, 429, 502, 504, 520, 521, 522, 523, 524])("retries %i under the same key", async (status) => {
    const seen = await against([reply(status), reply(201)], post())
    expect(seen).toMatchObject({ result: { status: 201 }, keys: { length: 2 }, distinct: 1 })
  })

  it("gets the replay of a charge that a proxy forwarded and then answered with 502", async () => {
    const app = await start({ form: "router" })
    const forward = (lose: boolean) => async (response) => {
      const { headers, status, text } = await app.send({ key: response.req.headers["idempotency-key"] })
      if (lose) return reply(502)(response)
      response.writeHead(status, headers).end(text)
    }
    const { result } = await against([forward(true), forward(false)], post())
    expect([result.status, result.headers["idempotent-replayed"], app.runs()]).toEqual([201, "true", 1])
  })

  it("stops at its bounds with the last response or error", async () => {
    expect(await against([reply(503)], post())).toMatchObject({ result: { status: 503 }, keys: { length: 10 } })
    expect(await against([drop], post({ attempts: 2 }))).toMatchObject({
      result: { reason: "Transport" },
      keys: { length: 2 }
    })
    const slow = [reply(409, { "retry-after": "40" })]
    expect(await against(slow, post())).toMatchObject({ result: { status: 409 }, pauses: [40_000] })
    expect(await against(slow, post({ within: "10 seconds" }))).toMatchObject({ result: { status: 409 }, pauses: [] })
  })

  it("sends other statuses, other methods and streamed bodies once", async () => {
    for (const status of [400, 410, 422, 500]) expect((await against([reply(status)], post())).keys).toHaveLength(1)
    expect((await against([reply(503)], (client, url) => HttpTier.withRetries(client).get(url))).keys).toEqual([
      undefined
    ])
    const body = HttpBody.stream(Stream.make(Buffer.from("pay")))
    expect((await against([reply(503)], post({}, { body }))).keys).toEqual([expect.any(String)])
  })

  it("sends the key of withKey in each attempt, and only for that call", async () => {
    const { keys } = await against([reply(503), reply(201)], (client, url) =>
      Effect.all([
        post()(client, url).pipe(HttpTier.withKey('a,"b"')),
        post({}, { headers: { "Idempotency-Key": "mine" } })(client, url).pipe(HttpTier.withKey("other")),
        HttpTier.withRetries(client).put(url).pipe(HttpTier.withKey("put")),
        post()(client, url)
      ])
    )
    const quoted = String.raw`"a,\"b\""`
    expect(keys).toEqual([quoted, quoted, "mine", '"put"', expect.stringMatching(/^"[0-9a-f-]{36}"$/)])
  })

  it("keeps the key of withKey from a request that the client makes on the way", async () => {
    const { keys } = await against([reply(201)], (client, url) =>
      post()(
        HttpClient.tapRequest(client, () => post()(client, url)),
        url
      ).pipe(HttpTier.withKey("k"))
    )
    expect(keys).toEqual([expect.stringMatching(/^"[0-9a-f-]{36}"$/), '"k"'])
  })

  it.each(["", "é", "a\nb", "k".repeat(256), undefined])("sends nothing under the bad key %#", async (key) => {
    const seen = await against([reply(201)], (client, url) => post()(client, url).pipe(HttpTier.withKey(key)))
    expect(seen).toMatchObject({
      result: { reason: "Encode", description: expect.stringContaining("withKey") },
      keys: []
    })
  })

  it("warns of a withKey that no client took", async () => {
    const logs: Array<string> = []
    const logger = Logger.replace(
      Logger.defaultLogger,
      Logger.make(({ message }) => logs.push(String(message)))
    )
    await against([reply(201)], (client, url) =>
      Effect.all([client.post(url), post()(client, url)].map(HttpTier.withKey("k"))).pipe(Effect.provide(logger))
    )
    expect(logs).toEqual([expect.stringContaining("withRetries")])
  })

  it("keeps the caller's own key, and sees through filterStatusOk", async () => {
    const own = post({}, { headers: { "Idempotency-Key": "mine" } })
    const seen = await against([reply(409), reply(201)], (client, url) => own(HttpClient.filterStatusOk(client), url))
    expect(seen).toMatchObject({ result: { status: 201 }, keys: ["mine", "mine"] })
  })

  it("retries an attempt that timed out", async () => {
    let attempts = 0
    const impatient = HttpClient.transformResponse((sent) =>
      Effect.flatMap(sent, (response) =>
        ++attempts === 1 ? Effect.timeout(Effect.never, "1 second") : Effect.succeed(response)
      )
    )
    const seen = await against([reply(201)], (client, url) => post()(impatient(client), url))
    expect(seen).toMatchObject({ result: { status: 201 }, keys: { length: 2 }, distinct: 1 })
  })

  it("mints a key for each run of one Effect, unless the last run's fate is open", async () => {
    const thrice = (concurrency) => (client, url) =>
      Effect.replicateEffect(Effect.either(post({ attempts: 1 })(client, url)), 3, { concurrency })
    expect((await against([reply(201)], thrice(1))).distinct).toBe(3)
    expect((await against([reply(201)], thrice(3))).distinct).toBe(3)
    const { keys } = await against([drop, reply(201)], thrice(1))
    expect([keys[1] === keys[0], keys[2] === keys[0]]).toEqual([true, false])
    const outerRetry = (client, url) =>
      client.pipe(HttpTier.withRetries(), HttpClient.filterStatusOk, HttpClient.retryTransient({ times: 2 })).post(url)
    expect(await against([reply(500), reply(201)], outerRetry)).toMatchObject({ keys: { length: 2 }, distinct: 1 })
  })
})
