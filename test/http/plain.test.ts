import { Effect, ManagedRuntime, Stream } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import { expect, it, onTestFinished, vi } from "vitest"
import { toSettings } from "../../src/http/Options.js"
import { guardRequest } from "../../src/http/protocol.js"

vi.mock("@effect/platform/HttpServerRequest", () => expect.fail("The protocol loaded the platform"))
vi.mock("@effect/platform/HttpServerResponse", () => expect.fail("The protocol loaded the platform"))

const created = (run: number) =>
  Effect.succeed({ status: 201, headers: { "x-run": `${run}` }, body: Buffer.from("ok") })

/** The protocol over plain objects, which is all that an adapter has to provide. `respond` is told which run it is. */
const start = (respond = created, options = {}) => {
  const runtime = ManagedRuntime.make(MemoryStorage.layer())
  onTestFinished(() => runtime.dispose())
  const settings = toSettings({ name: "shop", principal: null, ...options })
  let runs = 0
  const run = () => respond(++runs)
  const caller = () => Effect.succeed({ principal: undefined, isAuthenticated: false })
  const send = ({ body = Buffer.from('{"a":1,"b":2}'), headers = { "idempotency-key": "k" } } = {}) =>
    Effect.gen(function* () {
      const request = { method: "POST", url: "https://shop.test/charge", headers, body: () => body }
      const response = yield* guardRequest({ request, caller, run }, settings) ?? run()
      const chunks = response.body instanceof Uint8Array ? [response.body] : yield* Stream.runCollect(response.body)
      return { status: response.status, headers: response.headers, text: Buffer.concat([...chunks]).toString() }
    }).pipe(Effect.scoped, runtime.runPromise)
  return { send, runs: () => runs }
}

const problem = (status: number, reason: string) => ({
  status,
  headers: { "content-type": "application/problem+json" },
  text: expect.stringContaining(`urn:effect-idempotency:${reason}`)
})

it("runs once, and replays to the same request however its body arrives", async () => {
  const app = start()
  expect(await app.send()).toEqual({ status: 201, headers: { "x-run": "1" }, text: "ok" })
  const replay = { status: 201, headers: { "x-run": "1", "idempotent-replayed": "true" }, text: "ok" }
  expect(await app.send()).toEqual(replay)
  expect(await app.send({ body: new Blob(['{"b":2,', '"a":1}']).stream() })).toEqual(replay)
  expect(app.runs()).toBe(1)
})

it("replays an upload with another boundary", async () => {
  const app = start()
  const upload = (content: string) => {
    const form = new FormData()
    form.set("file", new Blob([content]), "a.txt")
    const { body, headers } = new Response(form)
    return app.send({ body, headers: { ...Object.fromEntries(headers), "idempotency-key": "k" } })
  }
  const statuses = [await upload("1"), await upload("1"), await upload("2")].map(({ status }) => status)
  expect([statuses, app.runs()]).toEqual([[201, 201, 422], 1])
})

it("leaves a request without a key to the application", async () => {
  const app = start()
  await app.send({ headers: {} })
  expect(await app.send({ headers: {} })).toMatchObject({ headers: { "x-run": "2" } })
})

it("refuses a missing key, a bad key and a large body", async () => {
  const app = start(created, { required: true, maxBodyBytes: 4 })
  expect(await app.send({ headers: {} })).toMatchObject(problem(400, "missing-key"))
  expect(await app.send({ headers: { "idempotency-key": "a, b" } })).toMatchObject(problem(400, "invalid-key"))
  expect(await app.send({ body: new Blob(["12345"]).stream() })).toMatchObject(problem(413, "body-too-large"))
  expect(app.runs()).toBe(0)
})

it("answers 409 in flight, and 422 to another body or other credentials", async () => {
  const [entered, opened] = [Effect.unsafeMakeLatch(), Effect.unsafeMakeLatch()]
  const app = start((run) => entered.open.pipe(Effect.zipRight(opened.await), Effect.zipRight(created(run))))
  const headers = { "idempotency-key": "k", cookie: "sid=1" }
  const first = app.send({ headers })
  await Effect.runPromise(entered.await)
  expect(await app.send({ headers })).toMatchObject(problem(409, "in-flight"))
  opened.unsafeOpen()
  expect((await first).status).toBe(201)
  expect(await app.send({ headers, body: Buffer.from("2") })).toMatchObject(problem(422, "key-reused"))
  expect(await app.send()).toMatchObject(problem(422, "credentials-changed"))
  expect(app.runs()).toBe(1)
})

it("passes a failure on, and runs again after it and after a 503", async () => {
  const ends = [Effect.fail(new Error("down")), Effect.succeed({ status: 503, headers: {}, body: Buffer.alloc(0) })]
  const app = start((run) => ends[run - 1] ?? created(run))
  await expect(app.send()).rejects.toThrow("down")
  expect([(await app.send()).status, (await app.send()).status, (await app.send()).status]).toEqual([503, 201, 201])
  expect(app.runs()).toBe(3)
})

it("records a streamed body as it is sent, and replays it", async () => {
  const app = start((run) =>
    Effect.succeed({ status: 200, headers: {}, body: Stream.encodeText(Stream.make("run ", `${run}`)) })
  )
  expect(await app.send()).toEqual({ status: 200, headers: {}, text: "run 1" })
  expect(await app.send()).toEqual({ status: 200, headers: { "idempotent-replayed": "true" }, text: "run 1" })
})
