// The guard on inputs that it was not tuned to.
import type { Work } from "../harness/contestant.js"
import type { Scenario } from "../harness/scenario.js"
import { cluster, delayed } from "../harness/stores.js"
import type { Field } from "./field.js"
import { floor, nodeIdempotency, onMemory, onPostgres, onRedis, ours, oursAs, powertools, without } from "./field.js"

const scenario = (id: string, what: string, field: Field, work: Partial<Work>, rest?: Partial<Scenario>): Scenario => ({
  id: `wide/${id}/${field.id}`,
  title: `${field.name}, ${what}`,
  store: field.store,
  work: { concurrency: 64, ...work },
  entries: field.entries,
  ...rest
})

const servers = [onRedis, onPostgres]
const everywhere = [onMemory, ...servers]
const firstRunsOnly = { phases: ["first"] } as const
const sizes = [
  { id: "100b", name: "100 B", bytes: 100, concurrency: 64 },
  { id: "10kb", name: "10 KB", bytes: 10_000, concurrency: 64 },
  { id: "1mb", name: "1 MB", bytes: 1_000_000, concurrency: 8 }
]

const crowds = [8, 512, 10_000].flatMap((concurrency) =>
  servers.map((field) =>
    scenario(`concurrency-${concurrency}`, `${concurrency.toLocaleString("en-US")} concurrent`, field, { concurrency })
  )
)

const awaiting = everywhere.map((field) =>
  scenario("await", "512 handlers that wait 1 ms", field, { concurrency: 512, handlerMillis: 1 }, firstRunsOnly)
)

const results = sizes.flatMap(({ id, name, bytes, concurrency }) =>
  servers.map((field) => scenario(`result-${id}`, `results of ${name}`, field, { concurrency, resultBytes: bytes }))
)

// On Redis, Powertools drops the payload's hash when it stores the result, and then refuses every duplicate.
const fingerprints = sizes.map(({ id, name, bytes, concurrency }) =>
  scenario(`fingerprint-${id}`, `fingerprints of ${name}`, without(onRedis, powertools), {
    concurrency,
    fingerprintBytes: bytes
  })
)

// Neither Powertools nor the bare commands can wait for a run in flight.
const hotKey = everywhere.map((field) =>
  scenario(
    "hot-key",
    "1,000 duplicates of one key in flight",
    without(field, powertools, floor),
    { concurrency: 1000, copies: 1000, handlerMillis: 10 },
    firstRunsOnly
  )
)

const distant = servers.map((field) =>
  scenario("delay", "1 ms of added delay", { ...field, store: delayed(field.store, 1) }, {})
)

// The Redis adapter of @node-idempotency cannot take a cluster.
const onCluster = { ...without(onRedis, nodeIdempotency), id: "redis", name: "Redis Cluster", store: cluster }

const traced = oursAs("inside a span", "traced")
const spanOutside = oursAs("beside a span", "span-outside", "reference")
const untraced = oursAs("no span", "guard", "reference")
const tracing: Partial<Scenario> = {
  entries: [traced, spanOutside, untraced, floor],
  comparisons: [spanOutside, untraced].map(({ name }) => ({ of: traced.name, against: name }))
}

const fromPromises = [onMemory, onRedis].map((field) => {
  const entries = field.entries.map((entry) => (entry === ours ? oursAs(ours.name, "runPromise") : entry))
  return scenario("run-promise", "ManagedRuntime.runPromise for each call", { ...field, entries }, {})
})

export const wide: ReadonlyArray<Scenario> = [
  ...crowds,
  ...awaiting,
  ...results,
  ...fingerprints,
  ...hotKey,
  ...distant,
  scenario("cluster", "64 concurrent", onCluster, {}),
  scenario("tracing", "tracing on", onRedis, {}, tracing),
  ...fromPromises
]
