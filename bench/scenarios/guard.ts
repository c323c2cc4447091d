import type { Scenario } from "../harness/scenario.js"
import type { Field } from "./field.js"
import { onMemory, onPostgres, onRedis, ours, powertoolsCached } from "./field.js"

const scenario = (field: Field, concurrency: number, first: number, duplicate: number): Scenario => ({
  id: `target/guard/${field.id}-${concurrency}`,
  title: `${field.name}, ${concurrency === 1 ? "one at a time" : `${concurrency} concurrent`}`,
  store: field.store,
  work: { concurrency },
  entries: field.entries,
  comparisons: [{ of: ours.name, targets: { first, duplicate } }]
})

export const guard: ReadonlyArray<Scenario> = [
  scenario(onPostgres, 64, 10, 20),
  scenario({ ...onRedis, entries: [...onRedis.entries, powertoolsCached] }, 64, 2, 3),
  scenario(onMemory, 64, 2, 2),
  scenario(onPostgres, 1, 1.2, 3),
  scenario(onRedis, 1, 1, 2)
]
