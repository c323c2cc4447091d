import { HttpApp, HttpServer, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Effect, Option, Stream } from "effect"
import { Readable } from "node:stream"
import { describe, expect, it } from "vitest"
import { bodyOf, keepBody } from "../../src/compat/keepBody.js"
import { listen, toRequest } from "../http/harness.js"

const assumes = (what: string) => `src/compat/keepBody.ts assumes that ${what}`

const servers = {
  "a Node server": async (app) => fetch(toRequest((await listen(HttpServer.serve(app))).url, { body: "1" })),
  "a web handler": (app) => HttpApp.toWebHandler(app)(toRequest("http://127.0.0.1", { body: "1" }))
}

describe.each(Object.keys(servers))("on %s", (server) => {
  /** What `use` makes of a request whose body is "1"; nothing if it fails or hangs. */
  const ask = async (use) => {
    const app = Effect.flatMap(HttpServerRequest.HttpServerRequest, use).pipe(
      Effect.timeout("30 seconds"),
      Effect.interruptible,
      Effect.flatMap(HttpServerResponse.json)
    )
    return (await servers[server](app)).json().catch(() => undefined)
  }

  it("the body can be read from the request's source", async () => {
    const read = (request) => Effect.promise(() => Readable.from(bodyOf(request)).toArray())
    const text = await ask((request) => Effect.map(read(request), (chunks) => Buffer.concat(chunks).toString()))
    expect(text, assumes("source is Node's IncomingMessage or a web Request")).toBe("1")
  })

  it.each(["text", "json"])("a body that was read as %s can be had again", async (reader) => {
    const text = await ask((request) => Effect.map(request[reader], () => String(bodyOf(request))))
    expect(text, assumes("the request caches its text, and then gives it at once")).toBe("1")
  })

  it("every reader gives the kept body", async () => {
    const seen = await ask((request) => {
      keepBody(request, Buffer.from("2"))
      const bytes = Effect.map(request.arrayBuffer, (buffer) => Buffer.from(buffer).toString())
      const streamed = Stream.mkString(Stream.decodeText(request.stream))
      return Effect.all([request.text, request.json, request.urlParamsBody, bytes, streamed, request.modify({}).text])
    })
    const expected = ["2", 2, [["2", ""]], "2", "2", "2"]
    expect(seen, assumes("the readers are on the prototype, and json and urlParamsBody use text")).toEqual(expected)
  })

  it("the request has no other reader", async () => {
    const getters = (object) =>
      object === null
        ? []
        : Object.entries(Object.getOwnPropertyDescriptors(object))
            .flatMap(([name, { get }]) => (get === undefined ? [] : [name]))
            .concat(getters(Object.getPrototypeOf(object)))
    // The platform's own `unsafeText` and `unsafeJson` use `text`, and throw until it has been read.
    const isReader = (request, name: string) => {
      const value = name.startsWith("unsafe") ? undefined : request[name]
      return !Option.isOption(value) && (Effect.isEffect(value) || Stream.StreamTypeId in Object(value))
    }
    const readers = await ask((request) =>
      Effect.succeed([...new Set(getters(request))].filter((name) => isReader(request, name)))
    )
    const known = ["arrayBuffer", "json", "multipart", "multipartStream", "stream", "text", "upgrade", "urlParamsBody"]
    expect(readers.sort(), assumes("it replaces every way to read a body")).toEqual(known)
  })
})
