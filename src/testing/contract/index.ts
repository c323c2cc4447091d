import * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import { Storage } from "../../Storage.js"
import { guardRules } from "./guarded.js"
import { operationRules } from "./operations.js"
import { Probe } from "./Probe.js"
import { recordRules } from "./records.js"

/** One rule that every storage must keep. */
export interface ContractTest {
  /** The rule, as a sentence. */
  readonly name: string
  /** Builds the Layer, tries the rule, and rejects with what was expected if it is broken. */
  readonly run: () => Promise<void>
}

/**
 * The tests that the memory, Redis and Postgres Layers pass, for a backend of your own and any test runner. They run
 * in real time, on random keys that they delete afterwards, so the store need not be empty.
 *
 * @example
 * for (const { name, run } of storageContract(Storage.layer(myBackend))) it(name, run)
 */
export const storageContract = (layer: Layer.Layer<Storage, unknown>): ReadonlyArray<ContractTest> =>
  Object.entries({ ...operationRules, ...recordRules, ...guardRules }).map(([name, rule]) => ({
    name,
    run: () =>
      Effect.flatMap(Storage, ({ backend }) => {
        const probe = new Probe(backend)
        return Effect.ensuring(Effect.scoped(Effect.fnUntraced(rule)(probe)), Effect.exit(probe.cleanUp()))
      }).pipe(Effect.provide(layer), Effect.runPromise)
  }))
