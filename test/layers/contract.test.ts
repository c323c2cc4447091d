import { Effect, Layer } from "effect"
import { storageContract } from "effect-idempotency/testing"
import { describe, it } from "vitest"
import { storages } from "../support/storages.js"

describe.each(storages)("the Storage contract on $name", ({ fresh }) => {
  const layer = Layer.unwrapScoped(Effect.map(fresh, (worker) => worker({ timeout: "1 minute" })))
  for (const { name, run } of storageContract(layer)) it(name, run)
})
