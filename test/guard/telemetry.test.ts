import { expect } from "@effect/vitest"
import { Effect, Fiber, Logger, LogLevel, Metric, Option, TestClock, type Tracer } from "effect"
import { withIdempotency } from "effect-idempotency"
import * as QueueTier from "effect-idempotency/queue"
import { gate, job, jobKey } from "../support/handlers.js"
import { failing, onTestClock, reaches } from "../support/scenario.js"
import { unique } from "../support/storages.js"

/** The metrics of one name that are not zero, and the labels that they carry. */
const metricsOf = (name: string) =>
  Effect.map(Metric.snapshot, (pairs) => {
    const own = pairs.filter(({ metricKey }) => metricKey.tags.some((tag) => tag.value === name))
    const values = own.map(({ metricKey, metricState }) => {
      const state = metricState as { count?: number; value?: number }
      return [metricKey.name.replace("idempotency_", ""), state.count ?? state.value] as const
    })
    const labels = own.flatMap(({ metricKey }) => metricKey.tags.map(({ key, value }) => `${key}=${value}`))
    return { values: Object.fromEntries(values.filter(([, value]) => value !== 0)), labels: new Set(labels) }
  })

onTestClock("metrics count what happened, by tier and name and never by key", function* ({ worker }) {
  const [a, name, door] = [yield* worker({ wait: "0 millis" }), unique(), yield* gate]
  const handle = QueueTier.withIdempotency(({ work }: { id?: string; work: Effect.Effect<void, string> }) => work, {
    subscriber: name
  })
  const deliver = (id: string | undefined, work: Effect.Effect<void, string> = Effect.void) =>
    Effect.ignore(a.run(handle({ id, work })))
  yield* Effect.all([deliver("a"), deliver("a"), deliver("a"), deliver(undefined), deliver("b", Effect.fail("busy"))])
  const slow = yield* Effect.fork(deliver("c", door.pass))
  yield* Effect.all([door.reached, deliver("c"), door.open, Fiber.join(slow)])
  expect(yield* metricsOf(name)).toEqual({
    values: {
      runs_total: 3,
      replays_total: 2,
      keyless_total: 1,
      releases_total: 1,
      in_flight_total: 1,
      storage_latency_ms: 8
    },
    labels: new Set(["tier=queue", `name=${name}`])
  })
})

onTestClock("metrics show storage errors, pending confirms and lost claims", function* ({ tapped }) {
  const [a, name] = [yield* tapped(), unique()]
  a.link.intercept = failing("Claim")
  yield* Effect.flip(a.run(withIdempotency(Effect.void, { name, key: "a" })))
  a.link.intercept = failing("Confirm")
  yield* a.run(withIdempotency(Effect.void, { name, key: "b" }))
  expect((yield* metricsOf(name)).values).toMatchObject({ storage_errors_total: 2, pending_confirms: 1 })
  a.link.intercept = undefined
  const hang = yield* Effect.fork(a.run(withIdempotency(Effect.never, { name, key: "c", maxRun: "1 second" })))
  yield* Effect.all([
    TestClock.adjust("1 second"),
    Fiber.await(hang),
    a.run(reaches(`idempotency:effect:${name}:b`, "processed"))
  ])
  const { values } = yield* metricsOf(name)
  expect([values.pending_confirms, values.lost_claims_total]).toEqual([undefined, 1])
})

onTestClock(
  "a handler that its caller stopped has lost no claim, though the Layer then closes",
  function* ({ worker }) {
    const [a, name] = [yield* worker(), unique()]
    const slowToStop = Effect.onInterrupt(Effect.never, () => Effect.sleep("5 seconds"))
    yield* Effect.fork(Effect.timeout(a.run(withIdempotency(slowToStop, { name, key: "a" })), "1 second"))
    yield* TestClock.adjust("12 seconds")
    yield* Effect.zipRight(Effect.fork(a.close), TestClock.adjust("1 minute"))
    expect((yield* metricsOf(name)).values).toEqual({ runs_total: 1, releases_total: 1, storage_latency_ms: 2 })
  }
)

onTestClock("a traced caller gets a span around its handler, and an untraced one none", function* ({ worker }) {
  const [a, spans] = [yield* worker(), [] as Array<Tracer.Span>]
  const tracer = yield* Effect.tracer
  const recording = { ...tracer, span: (...args) => (spans.push(tracer.span(...args)), spans.at(-1)!) } as Tracer.Tracer
  yield* a.run(withIdempotency(Effect.void, { ...job, key: "untraced" })).pipe(Effect.withTracer(recording))
  expect(spans).toEqual([])

  const call = withIdempotency(Effect.withSpan(Effect.void, "handler"), job)
  yield* a.run(Effect.all([call, call])).pipe(Effect.withSpan("request"), Effect.withTracer(recording))
  const family = spans.map(({ name, parent, status }) => [
    name,
    (Option.getOrUndefined(parent) as Tracer.Span)?.name,
    status._tag
  ])
  expect(family).toEqual([
    ["request", undefined, "Ended"],
    ["idempotency job", "request", "Ended"],
    ["handler", "idempotency job", "Ended"],
    ["idempotency job", "request", "Ended"]
  ])
  expect([spans[1]!, spans[3]!].map((span) => Object.fromEntries(span.attributes))).toMatchObject(
    [false, true].map((replayed) => ({
      "idempotency.key": jobKey,
      "idempotency.tier": "effect",
      "idempotency.replayed": replayed
    }))
  )
})

onTestClock("each skip is logged with its key, at debug level only", function* ({ logs, worker }) {
  const call = (yield* worker()).run(withIdempotency(Effect.void, job))
  const debug = Logger.withMinimumLogLevel(call, LogLevel.Debug)
  yield* Effect.all([debug, call, debug])
  expect(logs).toMatchObject([{ level: "DEBUG", annotations: { key: jobKey } }])
})
