import { HttpServerRequest, HttpServerRespondable, HttpServerResponse } from "@effect/platform"
import { Effect, flow, Schema } from "effect"
import { claim, KeyReused, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as HttpTier from "effect-idempotency/http"
import * as MemoryStorage from "effect-idempotency/memory"
import { describe, expect, it } from "vitest"
import { created, Declined, inMemory, setups, start } from "./harness.js"

const original = { name: "charge", key: "order-1", fingerprint: 1, success: Schema.Number }
const charge = (changes = {}) => withIdempotency(Effect.succeed(7), { ...original, ...changes })

const faults = { ResultUnavailable: { success: Schema.String }, KeyReused: { fingerprint: 2 }, InvalidKey: { key: "" } }

const inOwnFormat = Effect.catchAll(() => HttpServerResponse.text("no", { status: 400 }))
const asOwnError = Effect.mapError(() => new Declined({ run: 0 }))

// What the application makes of the error, inside the request's guard.
const answers = {
  "as a Problem": HttpTier.orProblem,
  "as a Problem's response": flow(HttpTier.orProblem, Effect.catchAll(HttpServerRespondable.toResponse)),
  "in the application's format": inOwnFormat,
  "in the application's format, after orProblem": flow(HttpTier.orProblem, inOwnFormat),
  "as the application's error": asOwnError,
  "as the application's error, after orProblem": flow(HttpTier.orProblem, asOwnError)
}

describe.each(setups)("$name", (setup) => {
  it.each(Object.keys(answers))("does not store an inner guard's error that is answered %s", async (how) => {
    let changes = {}
    const handler = () => answers[how](Effect.map(charge(changes), created))
    const app = await start(setup, handler, { releaseOn: () => false })
    await app.store.runPromise(charge())
    for (const [key, fault] of Object.entries(faults)) {
      changes = fault
      expect((await app.send({ key })).status, key).toBeGreaterThanOrEqual(400)
      changes = {}
      expect(await app.send({ key }), key).toMatchObject({ status: 201, text: '{"run":7}', replayed: false })
    }
  })

  it("stores the success of a handler that got past an inner guard's error", async () => {
    const recover = (run) => Effect.as(Effect.ignore(HttpTier.orProblem(charge(faults.InvalidKey))), created(run))
    const app = await start(setup, recover)
    await app.send()
    expect(await app.send()).toMatchObject({ text: '{"run":1}', replayed: true })
  })

  it("does not store the error of a guard that failed under a scoped claim", async () => {
    const failing = Effect.zipRight(claim({ name: "import", key: "file" }), inOwnFormat(charge(faults.InvalidKey)))
    const app = await start(setup, (run) => (run === 1 ? failing : created(run)))
    expect([(await app.send()).status, (await app.send()).status]).toEqual([400, 201])
  })

  it("does not store an inner HTTP guard's refusal", async () => {
    // Its response is too large to keep, so it answers its second call with 410.
    const inner = HttpTier.withIdempotency(created(0), { name: "inner", principal: null, maxResultBytes: 1 })
    const app = await start(setup, (run) => (run === 1 ? Effect.zipRight(inner, inner) : created(run)))
    expect((await app.send()).reason).toBe("response-unavailable")
    expect(await app.send()).toMatchObject({ status: 201, replayed: false })
  })
})

describe.each(inMemory)("$name", (setup) => {
  it("gives outer middleware the response of an application's error, also after an inner guard's failure", async () => {
    const outer = Effect.catchAll(() => HttpServerResponse.text("unexpected", { status: 500 }))
    const app = await start(setup, () => asOwnError(charge(faults.InvalidKey)), { outer })
    expect([(await app.send()).status, (await app.send()).status, app.runs()]).toEqual([402, 402, 2])
  })
})

it("does not store a guard's error, whatever status the application gives it", async () => {
  const accepted = { [HttpServerRespondable.symbol]: () => HttpServerResponse.empty({ status: 202 }) }
  const error = Object.assign(new KeyReused({ key: "order-1" }), accepted)
  const app = await start({ form: "router" }, (run) => (run === 1 ? error : created(run)))
  expect([(await app.send()).status, (await app.send()).status]).toEqual([202, 201])
})

it("does not store a Problem as the final error of a guard around a command, however loose its Schema", async () => {
  const options = { name: "pay", principal: null, key: HttpTier.requiredRequestKey }
  const pay = CommandTier.withIdempotency(() => Effect.void, options)
  const checkout = (headers) =>
    withIdempotency(pay(1), { name: "checkout", key: "order-1", failure: Schema.Struct({ _tag: Schema.String }) }).pipe(
      Effect.provideService(
        HttpServerRequest.HttpServerRequest,
        HttpServerRequest.fromWeb(new Request("http://127.0.0.1/", { headers }))
      ),
      Effect.match({ onFailure: (error) => error._tag, onSuccess: () => "paid" })
    )
  const both = Effect.all([checkout({}), checkout({ "idempotency-key": "k" })])
  expect(await Effect.runPromise(Effect.provide(both, MemoryStorage.layer()))).toEqual(["IdempotencyProblem", "paid"])
})
