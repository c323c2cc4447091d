import * as Metric from "effect/Metric"

/** A relay's metrics. */
export interface Metrics {
  /** Messages that are neither confirmed nor parked. */
  readonly backlogSize: Metric.Metric.Gauge<number>
  /** Seconds that the oldest of them has waited. Alert on this one. */
  readonly backlogAge: Metric.Metric.Gauge<number>
  /** Parked messages. */
  readonly parked: Metric.Metric.Gauge<number>
  /** Other sources that have messages in the table, and no relay. Alert on this one too. */
  readonly strandedSources: Metric.Metric.Gauge<number>
  /** Messages that the broker confirmed. */
  readonly published: Metric.Metric.Counter<number>
  /** Attempts that ended as `Unsendable` or `Unavailable`. */
  readonly failed: Metric.Metric.Counter<number>
}

/** What relays report. With two outboxes in one process, tell them apart with `Effect.tagMetrics`. */
export const metrics: Metrics = {
  backlogSize: Metric.gauge("idempotency_outbox_backlog_size", {
    description: "Messages neither confirmed nor parked"
  }),
  backlogAge: Metric.gauge("idempotency_outbox_backlog_age_seconds", {
    description: "The wait of the oldest such message"
  }),
  parked: Metric.gauge("idempotency_outbox_parked", { description: "Messages that wait for a redrive" }),
  strandedSources: Metric.gauge("idempotency_outbox_stranded_sources", {
    description: "Sources that have messages and no relay"
  }),
  published: Metric.counter("idempotency_outbox_published_total", {
    description: "Confirmed messages",
    incremental: true
  }),
  failed: Metric.counter("idempotency_outbox_failed_total", {
    description: "Failed attempts to publish",
    incremental: true
  })
}
