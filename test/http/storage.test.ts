import { HttpServerResponse } from "@effect/platform"
import { Effect, Layer, Stream } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { describe, expect, it, vi } from "vitest"
import { created, Declined, gate, inMemory, start } from "./harness.js"

// Every module of the package is loaded again, as a second installed copy would be.
vi.resetModules()
const theirs = { ...(await import("effect-idempotency")), memory: await import("effect-idempotency/memory") }

const streamed = () => HttpServerResponse.stream(Stream.make(Buffer.from("csv")))

describe.each(inMemory)("$name", (setup) => {
  it("shows every claim to a decorator of Storage", async () => {
    const seen = []
    const decorate = (storage) => ({
      ...storage,
      claim: (request) => Effect.tap(storage.claim(request), ({ _tag }) => seen.push([request.key, _tag === "Lease"]))
    })
    const layer = Layer.provide(
      Layer.effect(Storage.Storage, Effect.map(Storage.Storage, decorate)),
      MemoryStorage.layer()
    )
    const app = await start(setup, (run) => (run === 1 ? created(run) : streamed()), { layer })
    for (const key of ["a", "a", "b"]) await app.send({ key })
    expect(seen).toEqual([
      ["idempotency:http:shop:a:alice", true],
      ["idempotency:http:shop:a:alice", false],
      ["idempotency:http:shop:b:alice", true],
      [expect.stringMatching(/^idempotency:http:body:/), true]
    ])
  })

  it("works on the Storage of a second installed copy", async () => {
    expect(theirs.memory.layer).not.toBe(MemoryStorage.layer)
    const stop = gate()
    const ends = [Effect.as(stop.pass, created(1)), new Declined({ run: 2 }), streamed()]
    const app = await start(setup, (run) => ends[run - 1], { layer: theirs.memory.layer() })
    const first = app.send({ key: "k201" })
    await stop.reached
    expect((await app.send({ key: "k201" })).reason).toBe("in-flight")
    stop.open()
    await first
    for (const status of [201, 402, 200]) {
      const { text } = await app.send({ key: `k${status}` })
      expect(await app.send({ key: `k${status}` })).toMatchObject({ status, text, replayed: true })
    }
    expect([(await app.send({ key: "k201", body: "2" })).reason, app.runs()]).toEqual(["key-reused", 3])
    await app.store.dispose()
    expect((await app.send({ key: "new" })).reason).toBe("storage-unavailable")
  })

  it("does not store the error of a second copy's guard inside the handler", async () => {
    const failing = theirs.withIdempotency(Effect.void, { name: "inner", key: "" })
    const app = await start(setup, (run) =>
      run === 1 ? Effect.mapError(failing, () => new Declined({ run })) : created(run)
    )
    expect([(await app.send()).status, (await app.send()).status]).toEqual([402, 201])
  })
})
