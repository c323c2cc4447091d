import { HttpServerResponse } from "@effect/platform"
import { Effect, Stream } from "effect"
import { randomBytes } from "node:crypto"
import { createReadStream, readFileSync } from "node:fs"
import { Readable } from "node:stream"
import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it, vi } from "vitest"
import { gate, inMemory, patient, setups, start } from "./harness.js"

const binary = randomBytes(5000)
const file = import.meta.filename
const chunks = (...texts: Array<string>) => Stream.encodeText(Stream.make(...texts))
const after = (effect, rest) => Stream.concat(Stream.drain(Stream.fromEffect(effect)), rest)
const comparable = (headers) => {
  const varying = ["date", "idempotent-replayed", "transfer-encoding", "content-length"]
  return Object.entries(headers).filter(([name]) => !varying.includes(name))
}
const form = () => {
  const data = new FormData()
  data.set("a", "1")
  return data
}

const kinds = {
  empty: [() => HttpServerResponse.empty(), ""],
  redirect: [() => HttpServerResponse.redirect("/next", { status: 303 }), ""],
  "empty text": [() => HttpServerResponse.text(""), ""],
  text: [() => HttpServerResponse.text("\ufeff支払い \u2028 😀"), "\ufeff支払い \u2028 😀"],
  controls: [() => HttpServerResponse.text("a\0b"), "a\0b"],
  json: [() => HttpServerResponse.json({ b: [], a: 1 }), '{"b":[],"a":1}'],
  bytes: [() => HttpServerResponse.uint8Array(binary.subarray(7)), binary.subarray(7)],
  "raw text": [() => HttpServerResponse.raw("raw"), "raw"],
  stream: [() => HttpServerResponse.stream(chunks("a", "", "b"), { contentType: "text/csv" }), "ab"],
  "empty stream": [() => HttpServerResponse.stream(Stream.empty), ""],
  "sized stream": [() => HttpServerResponse.stream(chunks("a", "b"), { contentLength: 2 }), "ab"],
  file: [() => HttpServerResponse.file(file), readFileSync(file)],
  "Node stream": [() => HttpServerResponse.raw(Readable.from(["a", "b"])), "ab"],
  "web stream": [() => HttpServerResponse.raw(new Blob([binary]).stream()), binary],
  "web response": [() => HttpServerResponse.raw(new Response("web", { status: 202 })), "web"],
  form: [() => HttpServerResponse.formData(form())]
}

describe.each(setups)("$name", (setup) => {
  it("replays every kind of response", async () => {
    let respond
    const app = await start(setup, () => respond())
    for (const [key, [make, body]] of Object.entries(kinds)) {
      respond = make
      const first = await app.send({ key })
      const again = await app.send({ key })
      if (body === undefined) expect(first.text).toContain(first.headers["content-type"].split("=")[1])
      else expect(first.bytes, key).toEqual(Buffer.from(body))
      expect([first.replayed, again.replayed, again.status], key).toEqual([false, true, first.status])
      expect(again.bytes, key).toEqual(first.bytes)
      expect(comparable(again.headers), key).toEqual(comparable(first.headers))
    }
    expect(app.runs()).toBe(Object.keys(kinds).length)
  })

  it("sends a response past the limit whole, and tells its retry so", async () => {
    const pieces = Array.from({ length: 50 }, (_, index) => binary.subarray(index * 100, index * 100 + 100))
    const large = [
      [() => HttpServerResponse.uint8Array(binary), binary],
      [() => HttpServerResponse.uint8Array(binary.subarray(0, 900)), binary.subarray(0, 900)],
      [() => HttpServerResponse.stream(Stream.rechunk(Stream.fromIterable(pieces), 1)), binary],
      [() => HttpServerResponse.file(file), readFileSync(file)]
    ]
    const app = await start(setup, (run) => large[run - 1][0](), { maxResultBytes: 1000 })
    for (const [index, [, body]] of large.entries()) {
      expect((await app.send({ key: `k${index}` })).bytes).toEqual(body)
      expect(await app.send({ key: `k${index}` })).toMatchObject({ status: 410, reason: "response-unavailable" })
    }
    expect(app.runs()).toBe(4)
  })

  it("streams to the first caller at once, and records to the end after a hang-up", async () => {
    const stop = gate()
    const events = []
    const app = await start(setup, () =>
      Effect.as(
        Effect.addFinalizer(() => Effect.sync(() => events.push("scope closed"))),
        HttpServerResponse.stream(
          Stream.concat(chunks("a"), after(stop.pass, chunks("b"))).pipe(
            Stream.ensuring(Effect.sync(() => events.push("stream ended")))
          )
        )
      )
    )
    const reader = (await app.open()).body.getReader()
    expect(Buffer.from((await reader.read()).value).toString()).toBe("a")
    void reader.cancel()
    await sleep(50)
    expect(await app.send()).toMatchObject({ status: 409, headers: { "retry-after": "1" } })
    stop.open()
    expect(await app.settled()).toMatchObject({ text: "ab", replayed: true })
    await vi.waitUntil(() => events.length === 2, patient)
    expect([events, app.runs()]).toEqual([["stream ended", "scope closed"], 1])
  })

  it("records a file whose client hung up before the handler returned", async () => {
    const stop = gate()
    const app = await start(setup, () => Effect.zipRight(stop.pass, HttpServerResponse.file(file)))
    const client = new AbortController()
    app.send({ signal: client.signal }).catch(() => {})
    await stop.reached
    client.abort()
    await sleep(50)
    stop.open()
    expect([(await app.settled()).bytes, app.runs()]).toEqual([readFileSync(file), 1])
  })

  it("does not run again, or replay half a body, after a stream fails midway", async () => {
    const broken = [
      () => HttpServerResponse.stream(Stream.concat(chunks("a"), Stream.fail("disk"))),
      () => HttpServerResponse.raw(createReadStream(`${file}.missing`))
    ]
    const app = await start(setup, (run) => broken[run - 1]())
    for (const key of ["a", "b"]) {
      await app.send({ key }).catch(() => {})
      const retry = await app.settled({ key })
      expect(retry).toMatchObject({ status: 410, problem: { detail: expect.stringContaining("answered with 200") } })
    }
    expect(app.runs()).toBe(2)
  })
})

describe.each(inMemory)("$name", (setup) => {
  it("lets an endless stream go at the client's pace, and ends it with the client", async () => {
    let made = 0
    let ended = false
    const endless = Stream.repeatEffect(Effect.sync(() => (made++, Buffer.alloc(1 << 16)))).pipe(
      Stream.ensuring(Effect.sync(() => (ended = true)))
    )
    const app = await start(setup, () => HttpServerResponse.stream(endless))
    const reader = (await app.open()).body.getReader()
    for (let received = 0; received < 3 << 20;) received += (await reader.read()).value.length
    expect((await app.send()).status).toBe(410)
    await vi.waitUntil(async () => {
      const before = made
      await sleep(200)
      return made === before
    }, patient)
    expect(made).toBeLessThan(1000)
    await reader.cancel()
    await vi.waitUntil(() => ended, patient)
    expect(app.runs()).toBe(1)
  })

  it("stops recording a slow stream at maxRun, but not sending it", async () => {
    const stop = gate()
    const slow = Stream.concat(chunks("a"), after(stop.pass, chunks("b", "c")))
    const app = await start(setup, () => HttpServerResponse.stream(slow), { maxRun: "500 millis" })
    const first = app.send()
    await stop.reached
    expect((await app.settled()).status).toBe(410)
    stop.open()
    expect([(await first).text, app.runs()]).toEqual(["abc", 1])
  })
})
