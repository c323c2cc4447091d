import type { SqlError } from "@effect/sql/SqlError"
import * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Context from "effect/Context"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Layer from "effect/Layer"
import * as Metric from "effect/Metric"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import * as Tracer from "effect/Tracer"
import { randomUUID } from "node:crypto"
import { withoutTransaction } from "../../compat/sqlContext.js"
import { type BacklogRow, backlogSql, toBacklog } from "../operate.js"
import { Publisher } from "../Publisher.js"
import { type Packed, unpack } from "../row.js"
import { Outbox } from "../service.js"
import { batchBytes, type Claimed, claimSql, readSql, renewSql, type Target } from "./claim.js"
import { makeRun } from "./database.js"
import { metrics } from "./metrics.js"
import { type RelayOptions, relaySettingsOf } from "./options.js"
import { publishBatch } from "./publish.js"
import { type PlaceRow, Search, type Settled, shelveSql } from "./search.js"
import { parks, type Results, settleSql } from "./settle.js"
import { makeSleeper } from "./sleeper.js"
import { reportStranded } from "./stranded.js"

// Room in flight is counted in sixteenths of a full batch, so a few small batches that hang do not use it up.
const fullBatch = 16
const roomInFlight = 4 * fullBatch
const shortestSqlTimeout = 5000
const errorPause = 1000
const measureInterval = 5000
const settleRetries = Schedule.intersect(Schedule.exponential("50 millis"), Schedule.recurs(6))

/** Repeats a step while `going`, whatever goes wrong in it. */
const keepDoing = (what: string, step: Effect.Effect<unknown, SqlError>, going = () => true): Effect.Effect<void> =>
  Effect.whileLoop({
    while: going,
    body: () =>
      Effect.catchAllCause(step, (cause) =>
        Effect.zipRight(warn(`could not ${what}, and will try again`, cause), Effect.sleep(errorPause))
      ),
    step: () => {}
  }).pipe(Effect.interruptible)

const warn = (problem: string, cause: Cause.Cause<unknown>): Effect.Effect<void> =>
  Effect.logWarning(`The outbox relay ${problem}`, cause)

const start = (options: RelayOptions): Effect.Effect<void, never, Outbox | Publisher | Scope.Scope> =>
  Effect.gen(function* () {
    const settings = relaySettingsOf(options)
    const outbox = yield* Outbox
    const publisher = yield* Publisher
    const { table } = outbox
    yield* Effect.orDie(outbox.mayRelay)
    const run = makeRun(outbox.sql, Math.max(settings.claimTtl, shortestSqlTimeout))
    const sleeper = yield* makeSleeper(outbox, settings, run)
    const search = new Search(settings.batchSize)
    const room = yield* Effect.makeSemaphore(roomInFlight)
    const tokens = new Set<string>()
    let outagePause = 0
    let open = true

    const report = ({ confirmed, failed }: Results): Effect.Effect<void> =>
      Effect.gen(function* () {
        yield* Metric.incrementBy(metrics.published, confirmed.length)
        yield* Metric.incrementBy(metrics.failed, failed.length)
        if (failed[0] === undefined) return
        yield* warn(`could not publish ${failed.length} message(s)`, Cause.fail(failed[0].error))
        for (const { error, row } of failed.filter((failure) => parks(failure, settings))) {
          const annotations = { id: row.message.id, topic: row.message.topic, reason: error.message }
          yield* Effect.annotateLogs(Effect.logError("The outbox relay parked a message"), annotations)
        }
      })

    const settle = (token: string, batch: Settled): Effect.Effect<void> =>
      run(settleSql(table, settings, token, batch.results)).pipe(
        Effect.retry({ schedule: settleRetries, while: () => open }),
        Effect.map(() => {
          search.settled(batch)
          if (search.following) sleeper.wake()
        }),
        Effect.catchAllCause((cause) => warn("could not settle a batch, which will be sent again", cause)),
        Effect.zipRight(report(batch.results))
      )

    const deliver = (token: string, target: Target, claimed: Claimed): Effect.Effect<void> => {
      const results: Results = { confirmed: [], failed: [] }
      const settling = Effect.suspend(() => settle(token, { target, claimed, results }))
      return run<Packed>(readSql(table, token)).pipe(
        Effect.flatMap((packed) => publishBatch(publisher, settings.publishTimeout, unpack(packed), results)),
        Effect.catchAllCause((cause) => warn("could not read a batch, and will try again", cause)),
        Effect.map(() => {
          // A millisecond for each message keeps an outage from churning through the backlog.
          const unavailable = results.failed.filter(({ error }) => error._tag === "Unavailable")
          outagePause = results.confirmed.length > 0 ? 0 : Math.min(errorPause, outagePause + unavailable.length)
        }),
        // `run` can be interrupted, so settling gets a fiber that shutdown does not reach.
        Effect.ensuring(Effect.flatMap(Effect.forkDaemon(settling), Fiber.await))
      )
    }

    const renew = Effect.suspend(() => run(renewSql(outbox, settings, tokens)))
    yield* Effect.forkScoped(keepDoing("renew its claims", Effect.zipRight(renew, Effect.sleep(settings.claimTtl / 3))))

    const measure = Effect.gen(function* () {
      const [took, rows] = yield* Effect.timed(run<BacklogRow>(`SET LOCAL enable_seqscan = on; ${backlogSql(outbox)}`))
      const { age, parked, size } = toBacklog(rows)
      yield* Metric.set(metrics.backlogSize, size)
      yield* Metric.set(metrics.backlogAge, Duration.toSeconds(age))
      yield* Metric.set(metrics.parked, parked)
      // Counting a huge backlog must not take the database from draining it.
      yield* Effect.sleep(Math.min(60_000, Math.max(measureInterval, 50 * Duration.toMillis(took))))
    })
    yield* Effect.forkScoped(keepDoing("measure its backlog", measure))
    yield* Effect.forkScoped(keepDoing("look for sources without a relay", reportStranded(outbox, run)))

    const deliveries = yield* FiberSet.make()

    const rest = Effect.suspend(() => {
      const stuck = search.takeStuck()
      if (stuck.length === 0) return sleeper.sleep
      return Effect.map(run<PlaceRow>(shelveSql(table, stuck)), (next) => search.shelved(next))
    })

    const step = Effect.gen(function* () {
      // Only this loop takes room, so what is free now is still free after the claim.
      yield* room.withPermits(fullBatch)(Effect.void)
      if (outagePause > 0)
        yield* Effect.ensuring(
          Effect.sleep(outagePause),
          Effect.sync(() => (outagePause = 0))
        )
      if (!open) return
      const token = randomUUID()
      const target = search.next(yield* Clock.currentTimeMillis)
      const [row] = yield* run<{ readonly claimed: string }>(claimSql(outbox, settings, token, target))
      const claimed = JSON.parse(String(row?.claimed)) as Claimed
      search.record(claimed, yield* Clock.currentTimeMillis)
      if (claimed.count > 0) {
        const share = Math.min(1, Math.max(claimed.count / settings.batchSize, claimed.bytes / batchBytes))
        const weight = yield* room.take(Math.ceil(share * fullBatch))
        tokens.add(token)
        const done = Effect.suspend(() => (tokens.delete(token), room.release(weight)))
        yield* FiberSet.run(deliveries, Effect.ensuring(deliver(token, target, claimed), done))
        sleeper.busy()
      }
      if (claimed.atEnd && !search.following) yield* rest
    })
    const claiming = yield* Effect.forkScoped(keepDoing("look for messages", step, () => open))

    yield* Effect.addFinalizer(() => {
      open = false
      sleeper.wake()
      return Effect.zipRight(Fiber.await(claiming), FiberSet.awaitEmpty(deliveries)).pipe(
        Effect.interruptible,
        Effect.timeoutOption(settings.grace),
        Effect.forkDaemon,
        Effect.flatMap(Fiber.await)
      )
    })
  })

/**
 * Publishes what was enqueued under the `source` of `Outbox.layer`, at least once each, for as long as the Layer lives.
 * Run as many as you like, in any processes. It holds no connection while it waits for the broker. It dies at start if
 * the role lacks a privilege, and after that never fails: it logs, backs off and carries on.
 */
export const layerRelay = (options: RelayOptions = {}): Layer.Layer<never, never, Outbox | Publisher> =>
  Layer.scopedDiscard(
    // The relay outlives whatever transaction or span it was started in.
    Effect.mapInputContext(start(options), (context: Context.Context<Outbox | Publisher | Scope.Scope>) =>
      Context.omit(Tracer.ParentSpan)(withoutTransaction(context))
    )
  )
