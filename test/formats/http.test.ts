import { HttpServerResponse } from "@effect/platform"
import { Effect, Layer } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { readFileSync } from "node:fs"
import { expect, it } from "vitest"
import { inMemory, start } from "../http/harness.js"

// Requests, the records that version 1 wrote for them, and its replays. Never change it: add a sample instead.
const sample = JSON.parse(readFileSync(new URL("samples/http-v1.json", import.meta.url), "utf8"))

const seeded = Layer.unwrapScoped(
  Effect.gen(function* () {
    const backend = yield* MemoryStorage.backend()
    const written = backend.execute(
      sample.records.map((record) => ({ _tag: "Confirm", owner: "v1", retention: Infinity, ...record }))
    )
    if (Effect.isEffect(written)) yield* written
    return Storage.layer(Effect.succeed(backend))
  })
)

it.each(inMemory)("replays the responses that version 1 stored: $name", async (setup) => {
  const app = await start(setup, () => HttpServerResponse.empty({ status: 500 }), { name: null, layer: seeded })
  for (const { replay, request } of sample.exchanges) {
    const { bytes, headers, reason, status } = await app.send(request)
    expect({ status, headers, reason, hex: bytes.toString("hex") }, request.key).toMatchObject(replay)
    expect((await app.send({ ...request, body: "other" })).status, request.key).toBe(422)
  }
  expect(app.runs()).toBe(0)
})
