import {
  HttpApi,
  HttpApiBuilder,
  HttpApiEndpoint,
  HttpApiGroup,
  HttpRouter,
  HttpServer,
  HttpServerRequest,
  HttpServerResponse
} from "@effect/platform"
import { Cause, Effect, Layer, Schema } from "effect"
import * as CommandTier from "effect-idempotency/command"
import * as HttpTier from "effect-idempotency/http"
import * as MemoryStorage from "effect-idempotency/memory"
import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it, vi } from "vitest"
import { storages } from "../support/storages.js"
import { forms, freshStore, gate, listen, patient, read, setups, start, toRequest, User } from "./harness.js"

const Amount = Schema.Struct({ amount: Schema.Number })

const command = (work = (_run: number): Effect.Effect<unknown, unknown> => Effect.void, options = {}) => {
  let runs = 0
  const handler = () => Effect.as(work(++runs), runs)
  const defaults = { name: "pay", principal: null, key: HttpTier.requestKey, success: Schema.Number }
  return Object.assign(CommandTier.withIdempotency(handler, { ...defaults, ...options }), { runs: () => runs })
}

const api = HttpApi.make("a").add(
  HttpApiGroup.make("g").add(
    HttpApiEndpoint.post("pay", "/charge").setPayload(Amount).addSuccess(Schema.Number).pipe(HttpTier.acceptsKey())
  )
)

const layers = {
  router: (pay) => {
    const route = HttpServerRequest.schemaBodyJson(Amount).pipe(
      Effect.flatMap(pay),
      HttpTier.orProblem,
      Effect.flatMap(HttpServerResponse.json)
    )
    return HttpServer.serve(HttpRouter.post(HttpRouter.empty, "/charge", route))
  },
  api: (pay) =>
    HttpApiBuilder.serve().pipe(
      Layer.provide(HttpApiBuilder.api(api)),
      Layer.provide(
        HttpApiBuilder.group(api, "g", (all) => all.handle("pay", ({ payload }) => HttpTier.orProblem(pay(payload))))
      )
    )
}

describe.each(forms.flatMap((form) => storages.map((storage) => ({ form, storage }))))(
  "without replay: $form, $storage.name",
  ({ form, storage }) => {
    const serve = async (pay) => {
      const { url } = await listen(Layer.provide(layers[form](pay), (await freshStore(storage))()))
      return async (request?) => read(await fetch(toRequest(url, request)))
    }

    it("runs a command once for the header's key, and answers its errors as problems", async () => {
      const send = await serve(command())
      const texts = []
      for (const key of ["k", '"k"', null, null]) texts.push((await send({ key })).text)
      expect(texts).toEqual(["1", "1", "2", "3"])
      expect(await send({ body: '{"amount":2}' })).toMatchObject({ status: 422, reason: "key-reused" })
      expect(await send({ key: '"k' })).toMatchObject({ status: 400, reason: "invalid-key" })
      const strict = await serve(command(undefined, { key: HttpTier.requiredRequestKey }))
      expect(await strict({ key: null })).toMatchObject({ status: 400, reason: "missing-key" })
    })

    it("finishes long after a hang-up: 409 with Retry-After, then the result", async () => {
      const stop = gate()
      const pay = command(() => stop.pass, { wait: "0 millis", grace: "1 millis" })
      const send = await serve(pay)
      const client = new AbortController()
      send({ signal: client.signal }).catch(() => {})
      await stop.reached
      client.abort()
      await sleep(100)
      const duplicate = await send()
      expect(duplicate).toMatchObject({ status: 409, reason: "in-flight" })
      expect(duplicate.headers["retry-after"]).toMatch(/^[1-9]\d*$/)
      stop.open()
      await vi.waitUntil(async () => (await send()).text === "1", patient)
      expect(pay.runs()).toBe(1)
    })
  }
)

it.each(setups)("with replay, keeps a command that ran though its request then failed: $name", async (setup) => {
  const pay = command(undefined, { principal: User })
  const app = await start(setup, (run) =>
    Effect.map(HttpTier.orProblem(pay({ amount: 1 })), (paid) =>
      HttpServerResponse.text(`${paid}`, { status: run === 1 ? 500 : 201 })
    )
  )
  expect([await app.send(), await app.send(), await app.send()]).toMatchObject([
    { status: 500 },
    { status: 201, text: "1", replayed: false },
    { status: 201, text: "1", replayed: true }
  ])
})

describe("within one request", () => {
  const inRequest = (effect) =>
    effect.pipe(
      Effect.catchAllCause((cause) => Effect.succeed(Cause.isDie(cause) ? Cause.squash(cause).message : cause)),
      Effect.provideService(
        HttpServerRequest.HttpServerRequest,
        HttpServerRequest.fromWeb(toRequest("http://127.0.0.1"))
      ),
      Effect.provide(MemoryStorage.layer()),
      Effect.runPromise
    )
  const slow = () => Effect.sleep("50 millis")

  it.each([
    [[1, 1], 1],
    [[1, 2], 1],
    [[1, 1], 2],
    [[1, 2], 2]
  ])("commands %j under one key are a defect, at a concurrency of %i", async (commands, concurrency) => {
    const pay = command(slow)
    expect(await inRequest(Effect.forEach(commands, pay, { concurrency }))).toMatch(/used the key ".*pay:k" twice/)
    expect(pay.runs()).toBe(1)
  })

  it("lets commands with two names share the header", async () => {
    expect(await inRequest(Effect.all([command()(1), command(undefined, { name: "mail" })(1)]))).toEqual([1, 1])
  })

  it("lets a call be retried after a failure", async () => {
    const pay = command((run) => (run < 3 ? Effect.fail("down") : Effect.void))
    expect(await inRequest(Effect.retry(pay(1), { times: 2 }))).toBe(3)
  })

  it.each([
    ["waits for the handler", (call) => call],
    ["leaves it behind", Effect.disconnect]
  ])("lets a call be retried after a timeout that %s", async (_, detach) => {
    const pay = command(slow)
    expect(await inRequest(Effect.orElse(Effect.timeout(detach(pay(1)), "5 millis"), () => pay(1)))).toBe(1)
    expect(pay.runs()).toBe(1)
  })

  it("still stops a handler after a timeout and its grace", async () => {
    const pay = command((run) => (run === 1 ? Effect.never : Effect.void), { grace: "5 millis" })
    expect(await inRequest(Effect.orElse(Effect.timeout(pay(1), "5 millis"), () => pay(1)))).toBe(2)
  })
})
