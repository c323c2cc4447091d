import { FileSystem, HttpIncomingMessage, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Effect, Layer, Option, Stream } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import { once } from "node:events"
import { connect } from "node:net"
import { describe, expect, it } from "vitest"
import { created, forms, inMemory, setups, start } from "./harness.js"

const Request = HttpServerRequest.HttpServerRequest
const json = (body, type = "application/json") => ({ body, type })
const form = (body) => ({ body, type: "application/x-www-form-urlencoded" })
const latin1 = (text: string) => Buffer.from(text, "latin1")
const query = (text: string) => ({ path: `/charge${text}` })
const upload = (...entries) => {
  const body = new FormData()
  for (const entry of entries) body.append(...entry)
  return { body }
}
const png = (content, name = "a.png", type = "image/png") => ["file", new Blob([content], { type }), name]
const parts = (boundary: string, contents: Array<string>, subtype = "form-data") => ({
  type: `multipart/${subtype}; boundary="${boundary}"`,
  body: latin1(contents.map((part) => `--${boundary}\r\n${part}\r\n`).join("") + `--${boundary}--\r\n`)
})
const field = (name, value, more = "") => `content-disposition: form-data; name="${name}"${more}\r\n\r\n${value}`
const many = (last: string) => [...Array.from({ length: 1100 }, () => field("a", "1")), field("z", last)]
const nested = (leaf: string) => "[".repeat(20_000) + leaf + "]".repeat(20_000)

// The first request, its resends, and requests that only look like it.
const cases = {
  json: [
    json('{"a":1,"b":{"c":[1,2],"d":"é/"}}'),
    [
      json(' {\r\n\t"b": {"d": "\\u00e9\\/", "c": [1.0, 2e0]}, "\\u0061": 1 }\n'),
      json('\ufeff{"a":1,"b":{"c":[1,2],"d":"é/"}}', "Application/JSON; Charset=UTF-8")
    ],
    [
      json('{"a":"1","b":{"c":[1,2],"d":"é/"}}'),
      json('{"a":1,"b":{"c":[2,1],"d":"é/"}}'),
      json('{"a":1,"b":{"c":[1,2],"d":"é/"},"e":null}'),
      json('{"a":0,"a":1,"b":{"c":[1,2],"d":"é/"}}'),
      json('{"a":1,"b":{"c":[1,2],"d":"é/"}}', "application/merge-patch+json"),
      json("")
    ]
  ],
  "large integers": [json("[9007199254740992]"), [json("[ 9007199254740992.0 ]")], [json("[9007199254740993]")]],
  "long fractions": [json("0.1"), [json("1e-1")], [json("0.10000000000000000001"), json("-0.1")]],
  "past a double's range": [json("1e400"), [json("10E+399")], [json("2e400"), json("null")]],
  "+json": [
    json('{"a":1,"b":2}', "a/b+json;v=1"),
    [json('{"b":2,"a":1}', 'a/b+json; v="1"')],
    [json('{"a":1,"b":2}', "a/b+json;v=2")]
  ],
  "a name that objects inherit": [
    json('{"__proto__":1}'),
    [json('{ "__proto__":1}')],
    [json('{"__proto__":2}'), json("{}")]
  ],
  "invalid JSON": [json("{a:1}"), [json("{a:1}")], [json("{a:2}")]],
  "JSON that is not UTF-8": [json(latin1('"\xe9"')), [json(latin1('"\xe9"'))], [json(latin1('"\xe8"'))]],
  "deep JSON": [json(nested("1")), [json(nested("1"))], [json(nested("2"))]],
  "JSON sent as a form": [form('{"a":"x+y"}'), [form('{ "a": "x+y" }')], [form('{"a":"x y"}')]],
  form: [
    form("a=x+y&b=%C3%A9&c=1&c=2"),
    [form("c=1&b=%c3%a9&c=2&a=x%20y&"), { body: new URLSearchParams("b=é&a=x y&c=1&c=2") }],
    [form("a=x%2By&b=%C3%A9&c=1&c=2"), form("a=x+y&b=%C3%A9&c=2&c=1"), form("a=x+y&b=%C3%A9&c=1%26c%3D2")]
  ],
  "Latin-1 form": [form("a=%E9"), [form("a=%E9")], [form("a=%E8")]],
  query: [query("?a=x+y&b=1&b=2"), [query("?b=1&a=x%20y&b=2")], [query("?a=x+y&b=2&b=1"), query("")]],
  text: [json("a b", "text/plain"), [json("a b", "text/plain;charset=utf-8")], [json("a  b", "text/plain")]],
  "no body": [{ body: null }, [json(""), form("")], [json("null")]],
  multipart: [
    upload(["a", "1"], png(latin1("\xff\0"))),
    [
      upload(["a", "1"], png(latin1("\xff\0"))),
      upload(png(latin1("\xff\0")), ["a", "1"]),
      parts("x y", [
        field("a", "1", "\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: 1"),
        field("file", "\xff\0", '; filename="a.png"\r\ncontent-type: image/png')
      ])
    ],
    [
      upload(["a", "2"], png(latin1("\xff\0"))),
      upload(["b", "1"], png(latin1("\xff\0"))),
      upload(["a", "1"], png(latin1("\xfe\0"))),
      upload(["a", "1"], png(latin1("\xff\0"), "b.png")),
      upload(["a", "1"], png(latin1("\xff\0"), "a.png", "image/gif")),
      upload(["a", "1"])
    ]
  ],
  "two files": [upload(png("1"), png("2")), [upload(png("1"), png("2"))], [upload(png("2"), png("1"))]],
  "empty multipart": [upload(), [upload()], [upload(["a", ""])]],
  "Latin-1 part": [
    parts("x", [field("a", "\xe9")]),
    [parts("yy", [field("a", "\xe9")])],
    [parts("x", [field("a", "\xe8")])]
  ],
  "part without headers": [parts("x", ["one"]), [parts("yy", ["one"])], [parts("x", ["two"])]],
  "many parts": [parts("x", many("1")), [parts("yy", many("1"))], [parts("x", many("2"))]],
  "multipart/mixed": [
    parts("x", ["\r\n1"], "mixed"),
    [parts("yy", ["\r\n1"], "mixed")],
    [parts("x", ["\r\n2"], "mixed")]
  ]
}

describe.each(setups)("$name", (setup) => {
  it("replays a body however it is resent, and refuses any changed value", async () => {
    const app = await start(setup)
    for (const [key, [first, same, others]] of Object.entries(cases)) {
      expect(await app.send({ key, ...first }), key).toMatchObject({ status: 201, replayed: false })
      for (const [at, each] of same.entries())
        expect((await app.send({ key, ...each })).replayed, `${key} ${at}`).toBe(true)
      for (const [at, each] of others.entries())
        expect((await app.send({ key, ...each })).status, `${key} ${at}`).toBe(422)
    }
    expect(app.runs()).toBe(Object.keys(cases).length)
  })
})

describe.each(inMemory)("$name", (setup) => {
  const answer = (read) => () => Effect.flatMap(Effect.flatMap(Request, read), HttpServerResponse.json)

  it("lets the handler read the body in every way, and again", async () => {
    const everyWay = (request) =>
      Effect.all([
        Effect.map(request.arrayBuffer, (bytes) => new Uint8Array(bytes).fill(0).length),
        request.json,
        request.modify({ url: "/other" }).text,
        request.urlParamsBody,
        Stream.mkString(Stream.decodeText(request.stream)),
        Effect.flatMap(HttpServerRequest.toWeb(request), (web) => Effect.promise(() => web.text()))
      ])
    const app = await start(setup, answer(everyWay))
    const body = '"é=1"'
    expect(JSON.parse((await app.send({ body })).text)).toEqual([6, "é=1", body, [['"é', '1"']], body, body])
  })

  it("lets the handler read an upload, and fails on one that is cut short", async () => {
    const both = (request) =>
      Effect.gen(function* () {
        const { a, file } = yield* request.multipart
        const content = yield* Effect.flatMap(FileSystem.FileSystem, (fs) => fs.readFileString(file[0].path))
        return [a, content, yield* Stream.runCount(request.multipartStream)]
      }).pipe(Effect.catchTag("MultipartError", ({ reason }) => Effect.succeed(reason)))
    const app = await start(setup, answer(both))
    expect(JSON.parse((await app.send(upload(["a", "1"], png("pixels")))).text)).toEqual(["1", "pixels", 2])
    const whole = parts("x", [field("file", "pixels", '; filename="a"')])
    expect((await app.send({ ...whole, key: "cut", body: whole.body.subarray(0, -10) })).text).toBe('"Parse"')
  })

  it("takes a body of 10 MiB, and not a byte more", async () => {
    const app = await start(
      setup,
      answer((request) => Effect.map(request.arrayBuffer, (bytes) => bytes.byteLength))
    )
    expect((await app.send({ body: Buffer.alloc((10 << 20) + 1) })).status).toBe(413)
    expect((await app.send({ body: Buffer.alloc(10 << 20) })).text).toBe(String(10 << 20))
  })

  it("refuses a body past the application's MaxBodySize or maxBodyBytes, whichever is smaller", async () => {
    const limit = Option.some(FileSystem.Size(1024))
    const inLayer = Layer.merge(MemoryStorage.layer(), Layer.succeed(HttpIncomingMessage.MaxBodySize, limit))
    for (const extras of [
      { outer: HttpIncomingMessage.withMaxBodySize(limit) },
      { layer: inLayer },
      { outer: HttpIncomingMessage.withMaxBodySize(Option.some(1 << 30)), maxBodyBytes: 1024 }
    ]) {
      const app = await start(setup, created, extras)
      for (const body of [Buffer.alloc(1025), new Blob([Buffer.alloc(1025)]).stream()]) {
        expect(await app.send({ body })).toMatchObject({ status: 413, text: expect.stringContaining("1024 bytes") })
      }
      expect([(await app.send({ body: Buffer.alloc(1024) })).status, app.runs()]).toEqual([201, 1])
    }
  })

  it("keeps a limit that the route sets", async () => {
    const app = await start(setup, () =>
      HttpIncomingMessage.withMaxBodySize(answer(({ text }) => text)(), Option.some(3))
    )
    expect((await app.send()).status).toBe(400)
  })

  it("shares the body with middleware that reads it before or after", async () => {
    const seen = []
    const peek = Effect.tap(
      Effect.flatMap(Request, ({ text }) => text),
      (text) => seen.push(text)
    )
    for (const outer of [(app) => Effect.zipRight(peek, app), (app) => Effect.zipLeft(app, peek)]) {
      const app = await start(
        setup,
        answer(({ json }) => json),
        { outer }
      )
      expect((await app.send({ body: "[1]" })).text).toBe("[1]")
      expect([(await app.send({ body: "[ 1]" })).replayed, (await app.send({ body: "[2]" })).status]).toEqual([
        true,
        422
      ])
    }
    expect(seen).toEqual(["[1]", "[ 1]", "[2]", "[1]", "[ 1]", "[2]"])
  })

  it("fails loudly if earlier middleware used the body up", async () => {
    const outer = (app) =>
      Effect.zipRight(
        Effect.flatMap(Request, ({ stream }) => Stream.runDrain(stream)),
        app
      )
    const app = await start(setup, created, { outer })
    expect([(await app.send()).status, app.runs()]).toEqual([500, 0])
  })
})

describe.each(forms)("%s, on a raw socket", (form) => {
  const head = (...lines: Array<string>) =>
    ["POST /charge HTTP/1.1", "Host: test", "Authorization: user=alice", ...lines, "", ""].join("\r\n")
  const exchange = async (port: number, text: string) => {
    const socket = connect(port, "127.0.0.1")
    socket.write(text)
    const [reply] = await once(socket, "data")
    socket.destroy()
    return String(reply)
  }

  it("refuses a header that comes twice", async () => {
    const app = await start({ form })
    for (const pair of [
      ["a", "a"],
      ["a", ""],
      ["", "a"],
      ['"a"', "b"],
      ["a", '"b"']
    ]) {
      const reply = await exchange(app.port, head(...pair.map((key) => `Idempotency-Key: ${key}`)))
      expect(reply).toMatch(/^HTTP\/1.1 400.*is repeated/s)
    }
    expect(app.runs()).toBe(0)
  })

  it("answers 413 without waiting for the rest of the body", async () => {
    const app = await start({ form }, created, { maxBodyBytes: 4 })
    expect(await exchange(app.port, head("Idempotency-Key: k", "Content-Length: 99999999999"))).toMatch(
      /^HTTP\/1.1 413/
    )
    const chunked = `${head("Idempotency-Key: k", "Transfer-Encoding: chunked")}5\r\n12345\r\n`
    expect(await exchange(app.port, chunked)).toMatch(/^HTTP\/1.1 413/)
  })

  it("neither runs nor claims for a body that breaks off", async () => {
    const app = await start({ form })
    const socket = connect(app.port, "127.0.0.1")
    socket.write(`${head("Idempotency-Key: k", "Content-Length: 12")}{"amo`)
    const [, response] = await once(app.server, "request")
    socket.destroy()
    await once(response, "close")
    expect(await app.send()).toMatchObject({ text: '{"run":1}', replayed: false })
  })
})
