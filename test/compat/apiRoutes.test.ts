import { HttpApi, HttpApiBuilder, HttpApiEndpoint, HttpApiGroup, HttpApiMiddleware, HttpServer } from "@effect/platform"
import { Cause, Effect, Layer, Schema } from "effect"
import { expect, it, onTestFinished } from "vitest"
import { errorEncoder, wrapRoutes } from "../../src/compat/apiRoutes.js"
import { Declined, toRequest } from "../http/harness.js"

class Marker extends HttpApiMiddleware.Tag<Marker>()("Marker") {}
class OnEndpoint extends HttpApiMiddleware.Tag<OnEndpoint>()("OnEndpoint") {}
class OnGroup extends HttpApiMiddleware.Tag<OnGroup>()("OnGroup") {}
class OnApi extends HttpApiMiddleware.Tag<OnApi>()("OnApi") {}

const endpoint = HttpApiEndpoint.post("charge", "/charge").setPayload(Schema.Number).addSuccess(Schema.Number)
const group = HttpApiGroup.make("g").add(endpoint.middleware(Marker).middleware(OnEndpoint)).middleware(OnGroup)
const api = HttpApi.make("a").add(group.addError(Declined)).middleware(OnApi)

const assumes = (what: string) => `src/compat/apiRoutes.ts assumes that ${what}`

it("a wrapper sits inside all middleware, and around decoding and encoding", async () => {
  const seen = []
  const wrap = (route) =>
    Effect.sync(() => seen.push("wrapper")).pipe(
      Effect.zipRight(route),
      Effect.tap(({ status }) => seen.push(status))
    )
  const live = HttpApiBuilder.group(api, "g", (all) =>
    wrapRoutes(
      all.handle("charge", ({ payload }) => Effect.succeed(payload + 1)),
      Marker,
      wrap
    )
  )
  const middleware = [OnEndpoint, OnGroup, OnApi].map((tag) =>
    Layer.succeed(
      tag,
      Effect.sync(() => seen.push(tag.key))
    )
  )
  const layer = HttpApiBuilder.api(api).pipe(Layer.provide(live), Layer.provide(middleware))
  const { dispose, handler } = HttpApiBuilder.toWebHandler(Layer.merge(layer, HttpServer.layerContext))
  onTestFinished(dispose)
  const send = (body: string) => handler(toRequest("http://127.0.0.1", { body }))

  expect(await (await send("1")).text(), assumes("a group can be rebuilt from copies of its items")).toBe("2")
  const calls = [seen.slice(0, 3).sort(), seen.splice(0).slice(3)]
  expect(calls, assumes("only the sets named middlewares decide what runs")).toEqual([
    ["OnApi", "OnEndpoint", "OnGroup"],
    ["wrapper", 200]
  ])
  expect((await send('"a"')).status).toBe(400)
  expect(seen, assumes("an endpoint without its four Schemas decodes nothing")).toContain("wrapper")
})

it("an API's errors can be encoded without its middleware", async () => {
  const encoded = Effect.flatMap(errorEncoder(api), (encode) => encode(Cause.fail(new Declined({ run: 1 }))))
  const status = await Effect.runPromise(encoded).then((response) => response.status, String)
  expect(status, assumes("buildMiddleware encodes errors, and takes its middleware from api.middlewares")).toBe(402)
})
