import { SqlClient } from "@effect/sql"
import { Context, Data, Deferred, Effect, Layer, Logger, Random, Schedule, Schema } from "effect"
import { isRetryable, Storage, withOutcome } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import { randomUUID } from "node:crypto"
import { Ledger } from "./ledger.js"
import { keyOf, messageId, operationName } from "./messages.js"
import { layerOf, type Store } from "./store.js"
import { witnessStalls, witnessStore } from "./witness.js"

export interface Settings {
  readonly store: Store
  readonly options?: Storage.Options | undefined
  /** The longest that a handler takes. */
  readonly handlerMillis?: number | undefined
  /** The share of runs that fail before their effect, and so release their key. */
  readonly failureRate?: number | undefined
  /**
   * On Postgres: each handler keeps a connection of the application's pool, or runs in the guard's own transaction and
   * adds a row to the table `effects`.
   */
  readonly sql?: "holdsConnection" | "ownTransaction" | undefined
}

export type Delivery = { run: string; replayed: boolean } | { error: string }
type Limits = Pick<Storage.Options, "claimTtl" | "retention" | "wait">

class HandlerFailed extends Data.TaggedError("HandlerFailed") {}

const lanes = 32
// Each worker takes a window of messages in an order of its own, so that all of them win claims and meet rivals.
const window = 256

/** What a worker process can be asked to do. Everything that happens goes into the ledger. */
export const makeConsumer = (name: string, ledgerPath: string, settings: Settings) =>
  Effect.gen(function* () {
    const { failureRate = 0, handlerMillis = 0, store } = settings
    const options = { ...settings.options, holder: name }
    const ledger = yield* Effect.acquireRelease(
      Effect.sync(() => new Ledger(ledgerPath, name)),
      (opened) => Effect.sync(() => opened.close())
    )
    yield* Effect.acquireRelease(
      Effect.sync(() => witnessStalls(ledger)),
      Effect.sync
    )
    const logger = Logger.replace(
      Logger.defaultLogger,
      Logger.map(Logger.logfmtLogger, (text) => ledger.append({ type: "log", text }))
    )
    // A short `timeout` also bounds the start, which a busy machine can miss.
    const services = yield* Layer.build(layerOf(store, options)).pipe(
      Effect.retry({ times: 10 }),
      Effect.provide(logger)
    )
    const witness = witnessStore(Context.get(services, Storage.Storage).backend, ledger)
    const storage = yield* Effect.provide(Storage.make(witness.backend, options), logger)
    const context = Context.add(services, Storage.Storage, storage)
    const sql = () => Context.unsafeGet(services, SqlClient.SqlClient)

    let toPark = 0
    let gate = yield* Deferred.make<void, HandlerFailed>()
    let next = 0
    let end = Infinity

    const work = (id: string) =>
      Effect.gen(function* () {
        if (Math.random() < failureRate) return yield* new HandlerFailed()
        const run = witness.ownerOf(keyOf(id)) ?? randomUUID()
        if (settings.sql === "holdsConnection") yield* sql().reserve
        if (settings.sql === "ownTransaction") yield* sql()`INSERT INTO effects VALUES (${id}, ${run})`
        ledger.append({ type: "effect", id, run })
        if (toPark > 0) {
          toPark--
          ledger.append({ type: "parked", id, run })
          yield* gate
        } else if (handlerMillis > 0) yield* Effect.sleep(Math.random() * handlerMillis)
        ledger.append({ type: "finished", id, run })
        return run
      }).pipe(Effect.scoped)

    const transaction = settings.sql === "ownTransaction" ? PostgresStorage.transaction : undefined
    const deliver = (id: string, limits?: Limits) =>
      withOutcome(work(id), { name: operationName, key: id, success: Schema.String, transaction, ...limits }).pipe(
        Effect.map(({ replayed, value }) => ({ run: value, replayed })),
        Effect.tap((result) => ledger.append({ type: "ack", id, ...result })),
        Effect.tapError((error) => Effect.sync(() => ledger.append({ type: "nack", id, error: error._tag })))
      )

    const deliverUntilAcked = (id: string, limits?: Limits) =>
      Effect.retry(deliver(id, limits), {
        while: (error) => isRetryable(error) || error._tag === "HandlerFailed" || error._tag === "SqlError",
        schedule: Schedule.jittered(Schedule.spaced("50 millis"))
      })

    function* shuffledIds() {
      while (next < end) {
        const from = next
        next = Math.min(next + window, end)
        const ids = Array.from({ length: next - from }, (_, index) => messageId(from + index))
        yield* Effect.runSync(Random.shuffle(ids))
      }
    }

    const commands = {
      /** Delivers one message once. */
      deliver: (id: string, limits?: Limits): Effect.Effect<Delivery, never, unknown> =>
        Effect.catchAll(deliver(id, limits), (error) => Effect.succeed({ error: error._tag })),
      deliverUntilAcked,
      /** Delivers copies of a message all at once, each again and again while its result is `stale`. */
      burst: (id: string, copies: number, stale?: string) =>
        Effect.repeat(deliverUntilAcked(id), {
          while: ({ run }) => run === stale
        }).pipe(Effect.replicateEffect(copies, { concurrency: "unbounded" })),
      /** Delivers the first `count` messages, each until it is acked. `Infinity` goes on until `windDown`. */
      consume: (count: number) =>
        Effect.suspend(() => {
          ;[next, end] = [0, count]
          const ids = shuffledIds()
          const lane = Effect.gen(function* () {
            for (let id = ids.next(); !id.done; id = ids.next()) yield* deliverUntilAcked(id.value)
          })
          return Effect.replicateEffect(lane, lanes, { concurrency: "unbounded", discard: true })
        }),
      /** Takes no further window of messages, and says how many messages it has taken. */
      windDown: () => Effect.sync(() => (end = next)),
      /** The next `count` handlers stop after their effect, until `letGo`. */
      park: (count = 1) => Effect.sync(() => void (toPark = count)),
      letGo: (outcome: "succeed" | "fail" = "succeed") =>
        Effect.gen(function* () {
          const opened = gate
          toPark = 0
          gate = yield* Deferred.make<void, HandlerFailed>()
          yield* Deferred.complete(opened, outcome === "succeed" ? Effect.void : Effect.fail(new HandlerFailed()))
        }),
      inspect: (id: string) =>
        Effect.map(Storage.inspect(keyOf(id)), (entry) => (entry._tag === "Some" ? entry.value : undefined)),
      wallClock: () => Effect.clockWith((clock) => clock.currentTimeMillis)
    }
    const provide = (effect: Effect.Effect<unknown, unknown, unknown>) =>
      effect.pipe(Effect.provide(context), Effect.provide(logger)) as Effect.Effect<unknown, unknown>
    return { commands, provide }
  })

export type Consumer = Effect.Effect.Success<ReturnType<typeof makeConsumer>>
