import { Effect } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { storageContract } from "effect-idempotency/testing"
import { expect, it } from "vitest"
import { brokenStores } from "../simulation/brokenStores.js"

const caughtBy: Record<keyof typeof brokenStores, string> = {
  "a claim reads, then writes": "of many claims at once",
  "a release does not check the owner": "only the owner's release",
  "a confirm does not check the owner": "a lapsed claim can be taken",
  "a claim never lapses": "a lapsed claim can be taken",
  "a processed key is kept for a second": "inspect follows a key",
  "fingerprints are dropped": "a claim keeps other owners out",
  "an owner's second claim is refused, as by SET NX": "the owner's claim, sent again",
  "a release does nothing": "only the owner's release"
}

it.each(Object.entries(caughtBy))("the contract suite fails a store where %s", async (mistake, rule) => {
  const layer = Storage.layer(Effect.map(MemoryStorage.backend(), brokenStores[mistake as keyof typeof caughtBy]))
  const test = storageContract(layer).find(({ name }) => name.startsWith(rule))!
  await expect(test.run()).rejects.toThrow(/^Expected/)
})

it("the contract suite deletes its records", async () => {
  const program = Effect.gen(function* () {
    const backend = yield* MemoryStorage.backend()
    const tests = storageContract(Storage.layer(Effect.succeed(backend)))
    yield* Effect.promise(() => Promise.all(tests.map(({ run }) => run())))
    return yield* backend.list({ prefix: "", state: undefined, cursor: undefined })
  })
  expect((await Effect.runPromise(Effect.scoped(program))).records).toEqual([])
})
