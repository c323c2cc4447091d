import { HttpApp, HttpRouter, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Effect, Schema } from "effect"
import { expect, it } from "vitest"
import { InnerHandlers, isPlatformsOwn, withoutSending } from "../../src/compat/preResponse.js"

const assumes = (what: string) => `src/compat/preResponse.ts assumes that ${what}`
const serve = (app, middleware?) => HttpApp.toWebHandler(app, middleware)(new Request("http://127.0.0.1/"))
const note = (seen: Array<string>, name: string) =>
  HttpApp.appendPreResponseHandler((_, response) => Effect.sync(() => (seen.push(name), response)))

it.each([
  ["twice after a success", HttpServerResponse.text("ok"), 2],
  ["once after a failure", Effect.fail(HttpServerResponse.text("no")), 1]
])("a server calls a pre-response handler that dies %s, and sends nothing", async (how, app, expected) => {
  let calls = 0
  const stop = HttpApp.appendPreResponseHandler((_, response) => (calls++, Effect.die(response)))
  const middleware = (inner) =>
    stop.pipe(Effect.zipRight(Effect.exit(inner)), Effect.as(HttpServerResponse.text("later")))
  const response = await serve(app, middleware)
  expect(calls, assumes(`the handler is called ${how}; otherwise a success is stored without its writes`)).toBe(
    expected
  )
  expect(await response.text(), assumes("the server then sends what its middleware returns")).toBe("later")
})

it("a server runs no pre-response handler for an answer of its middleware's own", async () => {
  const seen = []
  await serve(HttpServerResponse.empty(), () => Effect.as(note(seen, "outer"), HttpServerResponse.empty()))
  expect(seen, assumes("withOuterHandlers is the only one to run them")).toEqual([])
})

it("the app's pre-response handlers can run before the outer ones", async () => {
  const seen = []
  const app = Effect.gen(function* () {
    yield* note(seen, "outer")
    const handlers = new InnerHandlers()
    const response = yield* handlers.collect(Effect.as(note(seen, "inner"), HttpServerResponse.empty()))
    yield* handlers.apply(yield* HttpServerRequest.HttpServerRequest, response)
    seen.push("stored")
    return response
  })
  await serve(app)
  expect(seen, assumes("all pending handlers are in currentPreResponseHandlers")).toEqual(["inner", "stored", "outer"])
})

it.each([
  ["an unknown route", HttpRouter.empty, true],
  ["a ParseError", Schema.decodeUnknown(Schema.Number)("a"), true],
  ["a defect", Effect.die("bug"), true],
  ["the application's own 404", Effect.fail(HttpServerResponse.text("no", { status: 404 })), false]
])("the answer to %s can be recognised", async (_, app, expected) => {
  let failure
  const middleware = (inner) =>
    Effect.gen(function* () {
      failure = yield* Effect.flip(withoutSending(inner, yield* HttpServerRequest.HttpServerRequest, () => false))
      return failure
    })
  await serve(app, middleware)
  expect(isPlatformsOwn(failure), assumes("the platform's own errors are an empty 400, 404 or 5xx")).toBe(expected)
})
