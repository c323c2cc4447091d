// The contestants of the guard's scenarios.
import type { Entry } from "../harness/scenario.js"
import type { StartStore } from "../harness/stores.js"
import { memory, postgres, redis } from "../harness/stores.js"

export const ours: Entry = { name: "effect-idempotency", role: "ours", module: "guard/ours" }
export const floor: Entry = { name: "no library", role: "floor", module: "guard/floor" }
export const steadykey: Entry = { name: "steadykey", role: "peer", module: "guard/steadykey" }
export const nodeIdempotency: Entry = { name: "@node-idempotency", role: "peer", module: "guard/nodeIdempotency" }
export const powertools: Entry = { name: "Powertools", role: "peer", module: "guard/powertools" }

export const powertoolsCached: Entry = {
  ...powertools,
  name: "Powertools, local cache (does not ask Redis)",
  role: "reference",
  work: { variant: "local-cache" }
}

/** Ours in another set-up. */
export const oursAs = (name: string, variant: string, role: Entry["role"] = "ours"): Entry => ({
  ...ours,
  name,
  role,
  work: { variant }
})

/** A store, and everyone who supports it. */
export interface Field {
  readonly id: string
  readonly name: string
  readonly store: StartStore
  readonly entries: ReadonlyArray<Entry>
}

export const onMemory: Field = {
  id: "memory",
  name: "Memory",
  store: memory,
  entries: [ours, nodeIdempotency, steadykey, floor]
}

export const onRedis: Field = {
  id: "redis",
  name: "Redis",
  store: redis,
  entries: [ours, nodeIdempotency, powertools, steadykey, floor]
}

export const onPostgres: Field = {
  id: "postgres",
  name: "Postgres",
  store: postgres,
  entries: [ours, steadykey, floor]
}

export const without = (field: Field, ...entries: ReadonlyArray<Entry>): Field => ({
  ...field,
  entries: field.entries.filter((entry) => !entries.includes(entry))
})
