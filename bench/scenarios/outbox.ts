import type { Scenario } from "../harness/scenario.js"
import { postgres } from "../harness/stores.js"

export const outbox: Scenario = {
  id: "target/outbox/postgres",
  title: "Outbox relay",
  store: postgres,
  work: { concurrency: 1 },
  phases: ["first"],
  entries: [
    { name: "effect-idempotency", role: "ours", module: "outbox/ours" },
    { name: "with layerPublisher", role: "ours", module: "outbox/ours", work: { variant: "one-by-one" } },
    { name: "graphile-worker", role: "peer", module: "outbox/graphileWorker" },
    { name: "bare SQL drain", role: "floor", module: "outbox/floor" }
  ],
  comparisons: [{ of: "effect-idempotency", targets: { first: 3 } }, { of: "with layerPublisher" }]
}
