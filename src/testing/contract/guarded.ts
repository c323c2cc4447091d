import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { withIdempotency } from "../../Idempotency.js"
import * as Storage from "../../Storage.js"
import { lapse, type Rules, same } from "./Probe.js"

const patient = { timeout: "1 minute", wait: "1 minute" } as const

/** The real guard, on top of the backend. */
export const guardRules: Rules = {
  *"several workers run each key once, retry its failure, and all get its result"(probe) {
    const workers = yield* Effect.replicateEffect(Storage.make(probe.backend, patient), 3)
    const runs = Arr.replicate(0, 20)
    const handle = (index: number): Effect.Effect<number, unknown, Storage.Storage> =>
      Effect.suspend(() => {
        const run = ++runs[index]!
        return Effect.zipRight(lapse, run === 1 ? Effect.fail("passing") : Effect.succeed(100 * index + run))
      }).pipe(
        withIdempotency({ name: probe.id, key: String(index), success: Schema.Number }),
        Effect.retry({ while: (error) => error === "passing" })
      )
    const all = { concurrency: "unbounded" } as const
    const results = yield* Effect.forEach(
      [...workers, ...workers],
      (worker) => Effect.provideService(Effect.forEach(runs.keys(), handle, all), Storage.Storage, worker),
      all
    )
    same("each key's runs", runs, Arr.replicate(2, runs.length))
    const expected = runs.map((_, index) => 100 * index + 2)
    for (const seen of results) same("a worker's results", seen, expected)
  }
}
