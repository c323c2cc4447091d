import * as Metric from "effect/Metric"
import * as MetricBoundaries from "effect/MetricBoundaries"
import * as MetricKey from "effect/MetricKey"
import * as MetricLabel from "effect/MetricLabel"
import type { Metrics } from "../core/Lease.js"

type Add = (amount: number) => void

const latencyBuckets = MetricBoundaries.exponential({ start: 0.25, factor: 2, count: 17 })
const noLabels: ReadonlyArray<MetricLabel.MetricLabel> = []

export const makeMetrics = (tier: string, name: string): Metrics => {
  const labels = [MetricLabel.make("tier", tier), MetricLabel.make("name", name)]
  const adder = (
    key: MetricKey.MetricKey.Counter<number> | MetricKey.MetricKey.Gauge<number> | MetricKey.MetricKey.Histogram
  ): Add => {
    const metric = Metric.fromMetricKey(MetricKey.taggedWithLabels(key as MetricKey.MetricKey.Counter<number>, labels))
    return (amount) => metric.unsafeModify(amount, noLabels)
  }
  const counter = (id: string, description: string): Add =>
    adder(MetricKey.counter(`idempotency_${id}_total`, { description, incremental: true }))
  return {
    runs: counter("runs", "Handlers started under a claim"),
    replays: counter("replays", "Duplicates of a processed key"),
    inFlight: counter("in_flight", "Duplicates that found their key in flight"),
    keyless: counter("keyless", "Calls without a key, which ran unguarded"),
    releases: counter("releases", "Claims given up for a retry"),
    lostClaims: counter("lost_claims", "Runs that lost their claim"),
    storageErrors: counter("storage_errors", "Storage operations that failed or timed out"),
    pendingConfirms: adder(
      MetricKey.gauge("idempotency_pending_confirms", { description: "Finished runs that storage has yet to record" })
    ),
    storageLatency: adder(
      MetricKey.histogram("idempotency_storage_latency_ms", latencyBuckets, "Time for storage to answer, with queueing")
    )
  }
}
