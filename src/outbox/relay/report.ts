import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Metric from "effect/Metric"
import type { Results, Store } from "../Store.js"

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

const gauge = (name: string, description: string) => Metric.gauge(name, { description })
const counter = (name: string, description: string) => Metric.counter(name, { description, incremental: true })

/** What relays report. With two outboxes in one process, tell them apart with `Effect.tagMetrics`. */
export const metrics: Metrics = {
  backlogSize: gauge("idempotency_outbox_backlog_size", "Messages neither confirmed nor parked"),
  backlogAge: gauge("idempotency_outbox_backlog_age_seconds", "The wait of the oldest such message"),
  parked: gauge("idempotency_outbox_parked", "Messages that wait for a redrive"),
  strandedSources: gauge("idempotency_outbox_stranded_sources", "Sources that have messages and no relay"),
  published: counter("idempotency_outbox_published_total", "Confirmed messages"),
  failed: counter("idempotency_outbox_failed_total", "Failed attempts to publish")
}

// Also long enough for a service that starts beside this one to have started its own relay.
const shortestInterval = 5000
const longestInterval = 60_000

export const warn = (problem: string, cause: Cause.Cause<unknown>): Effect.Effect<void> =>
  Effect.logWarning(`The outbox relay ${problem}`, cause)

/** Counts and logs what became of a batch. */
export const reportResults = ({ confirmed, failed }: Results): Effect.Effect<void> =>
  Effect.gen(function* () {
    yield* Metric.incrementBy(metrics.published, confirmed.length)
    yield* Metric.incrementBy(metrics.failed, failed.length)
    if (failed[0] !== undefined)
      yield* warn(`could not publish ${failed.length} message(s)`, Cause.fail(failed[0].error))
    for (const { error, row } of failed.filter(({ retryIn }) => retryIn === null)) {
      const annotations = { id: row.message.id, topic: row.message.topic, reason: error.message }
      yield* Effect.annotateLogs(Effect.logError("The outbox relay parked a message"), annotations)
    }
  })

/** Sets the backlog's gauges, and waits until they are due again. */
export const reportBacklog = (store: Store): Effect.Effect<void, unknown> =>
  Effect.gen(function* () {
    const [took, { age, parked, size }] = yield* Effect.timed(store.backlog)
    yield* Metric.set(metrics.backlogSize, size)
    yield* Metric.set(metrics.backlogAge, Duration.toSeconds(age))
    yield* Metric.set(metrics.parked, parked)
    // Counting a huge backlog must not take the database from draining it.
    yield* Effect.sleep(Math.min(longestInterval, Math.max(shortestInterval, 50 * Duration.toMillis(took))))
  })

/** Waits, and then reports the other sources that have messages and no relay, as after a rename. */
export const reportStranded = (store: Store): Effect.Effect<void, unknown> =>
  Effect.gen(function* () {
    const sources = yield* Effect.delay(store.strandedSources(shortestInterval), shortestInterval)
    yield* Metric.set(metrics.strandedSources, sources.length)
    for (const name of sources.map((source) => JSON.stringify(source))) {
      yield* Effect.logError(
        `Outbox ${store.name} has messages of source ${name}, which has no relay. Run Outbox.layerRelay on Outbox.layer({ source: ${name} }) to publish them`
      )
    }
    if (sources.length > 0) yield* Effect.sleep(longestInterval - shortestInterval)
  })
