import { HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { PgClient } from "@effect/sql-pg"
import { Effect, FastCheck as fc, Layer, Redacted, Stream } from "effect"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { afterAll, beforeAll, describe, expect, it } from "vitest"
import { startPostgres, startRedis } from "../../../scripts/servers/index.js"
import { fromRelease } from "../../support/release.js"
import { unique } from "../../support/storages.js"
import { created, Declined, forms, start, User } from "../../http/harness.js"
import { largeBodies } from "../http/largeBodies.js"

const release = {
  http: await fromRelease("0.1.0", "/http"),
  redis: await fromRelease("0.1.0", "/redis"),
  postgres: await fromRelease("0.1.0", "/postgres")
}
const today = { redis: RedisStorage, postgres: PostgresStorage }

let redis
let postgres
beforeAll(async () => void ([redis, postgres] = await Promise.all([startRedis(), startPostgres()])))
afterAll(() => Promise.all([redis?.stop(), postgres?.stop()]))

const layers = {
  redis: (version, id: string) => version.redis.layer({ url: redis.url, keyPrefix: `${id}:` }),
  postgres: (version, id: string) =>
    Layer.provide(version.postgres.layer({ table: id }), PgClient.layer({ url: Redacted.make(postgres.url) }))
}

/** Makes a server of the release and one of today's code on one store. */
const both = (setup, store: keyof typeof layers, handler, options = {}) => {
  const id = unique()
  const common = { name: null, auth: Effect.succeed("alice"), ...options }
  return {
    before: () => start(setup, handler, { ...common, tier: release.http, layer: layers[store](release, id) }),
    after: () => start(setup, handler, { ...common, layer: layers[store](today, id) })
  }
}

const answers = {
  plain: created,
  streamed: (run) => HttpServerResponse.stream(Stream.make(Buffer.from(`run ${run}`), Buffer.from([0xff]))),
  error: (run) => new Declined({ run })
}
const answer = (run) =>
  Effect.flatMap(HttpServerRequest.HttpServerRequest, ({ headers }) => answers[headers["x-kind"]](run))

const requests = Object.keys(answers).flatMap((kind) =>
  [{}, { cookie: "sid=1" }, { authorization: "Bearer 1" }, { cookie: "sid=1", authorization: "Bearer 1" }].map(
    (headers, index) => ({ key: `${kind}-${index}`, user: null, headers: { ...headers, "x-kind": kind } })
  )
)

describe.each(forms.flatMap((form) => ["redis", "postgres"].map((store) => ({ form, store }))))(
  "$form, $store",
  ({ form, store }) => {
    it.each([
      ["a service", { principal: User }],
      ["a function", { principal: () => "alice" }],
      ["null", { principal: null }],
      ["a function, behind a gateway", { principal: () => "alice", authenticatedOutside: true }],
      ["null, behind a gateway", { principal: null, authenticatedOutside: true }]
    ])("replays the responses of 0.1.0 where the principal is %s", async (_, options) => {
      const { after, before } = both({ form }, store, answer, options)
      const old = await before()
      const firsts = []
      for (const request of requests) firsts.push(await old.send(request))
      const app = await after()
      for (const [index, request] of requests.entries()) {
        const { bytes, status } = firsts[index]
        expect(await app.send(request), request.key).toMatchObject({ status, bytes, replayed: true })
        expect((await app.send({ ...request, body: "2" })).reason, request.key).toBe("key-reused")
      }
      expect([old.runs(), app.runs()]).toEqual([requests.length, 0])
    })
  }
)

it.each([User, () => "alice", null])(
  "lets a server that still runs 0.1.0 replay today's responses: %#",
  async (principal) => {
    const { after, before } = both({ form: "router" }, "redis", answer, { principal })
    const [old, app] = [await before(), await after()]
    for (const request of requests) {
      const { bytes, status } = await app.send(request)
      expect(await old.send(request), request.key).toMatchObject({ status, bytes, replayed: true })
    }
  }
)

describe("a request that 0.1.0 answered is the same request today", () => {
  const sameRequest = async () => {
    const { after, before } = both({ form: "router", web: true }, "redis", created)
    const [old, app] = [await before(), await after()]
    return async (request) => {
      const keyed = { ...request, key: unique() }
      expect((await old.send(keyed)).status).toBe(201)
      expect((await app.send(keyed)).replayed).toBe(true)
    }
  }

  it("with a large body of each shape", async () => {
    const check = await sameRequest()
    for (const [type, make] of Object.values(largeBodies)) await check({ type, body: make(600_000) })
  })

  // Long enough, at times, to be cut into pieces at any place within a unit.
  const textOf = (...units: Array<string>) =>
    fc
      .tuple(fc.array(fc.constantFrom(...units), { maxLength: 7 }), fc.constantFrom(1, 1, 1, 9000), fc.nat(12))
      .map(([chosen, times, shift]) => "a".repeat(times > 1 ? shift : 0) + chosen.join("").repeat(times))

  const string = textOf("a", "é", "😀", "\\n", "\\\\", '\\"', "\\/", "\\u0061", "\\ud83d", "\\uDE00").map(
    (text) => `"${text}"`
  )
  const { value } = fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 2 },
      fc.json({ maxDepth: 2 }),
      string,
      fc.constantFrom("-0", "1.50E+2", "0.001", "1e1234567890123456", "01", '"\\u00"', '"\t"'),
      fc.array(tie("value"), { maxLength: 4 }).map((items) => `[${items.join(" , ")}]`),
      fc
        .array(fc.tuple(string, tie("value")), { maxLength: 4 })
        .map((pairs) => `{${pairs.map((pair) => pair.join(":"))}}`),
      fc
        .array(fc.tuple(fc.nat(20), fc.nat()), { minLength: 17, maxLength: 90, size: "max" })
        .map((pairs) => `{${pairs.map(([name, item]) => `"${name}":${item}`)}}`)
    )
  }))

  const formPart = fc.oneof(
    textOf("a", "+", "=", "~", "?", "é", "😀", "%20", "%c3%a9", "%F0%9F%98%80", "%EF%BB%BF"),
    textOf("a", "+", "%", "%4", "%41", "%25", "%C3%A9", "%E9"),
    textOf("a", "%", "%41", "Ł", "😀"),
    fc.string({ unit: fc.constantFrom("%", "%41", "é", "Ł", "+", "&", "="), maxLength: 6 })
  )
  const form = fc
    .array(fc.tuple(formPart, formPart), { maxLength: 4 })
    .map((fields) => fields.map((field) => field.join("=")).join("&"))

  const part = fc
    .tuple(
      fc.constantFrom(
        'name="a"',
        'name="b"',
        'name="é"; filename="f"',
        "name=\"a\"; filename*=utf-8''%",
        "",
        "\r\nbad"
      ),
      fc.constantFrom("", "\r\ncontent-type: application/json", "\r\ncontent-type: text/plain; charset=latin1"),
      fc.oneof(value, textOf("é", "😀", "\r\n", "\r\n--", "\0", "\ufffd"), fc.constant("\r\n-".repeat(100_000)))
    )
    .map(([names, type, content]) => `--x\r\ncontent-disposition: form-data; ${names}${type}\r\n\r\n${content}\r\n`)
  const parts = fc.tuple(fc.array(part, { maxLength: 4 }), fc.constantFrom("--x--", "--x--\r\n", "--x--\r\n", ""))

  it.each([
    ["JSON", value.map((body) => ({ body }))],
    ["form", form.map((body) => ({ body, type: "application/x-www-form-urlencoded" }))],
    ["query", form.map((query) => ({ path: `/charge?${query}` }))],
    [
      "multipart body",
      parts.map(([all, end]) => ({ body: all.join("") + end, type: "multipart/form-data; boundary=x" }))
    ]
  ])("with any %s", async (_, request) => {
    await fc.assert(fc.asyncProperty(request, await sameRequest()), {
      seed: 1,
      numRuns: 300,
      endOnFailure: true
    })
  })
})
