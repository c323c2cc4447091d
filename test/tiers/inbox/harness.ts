import { PgClient } from "@effect/sql-pg"
import {
  Cause,
  Context,
  Effect,
  Exit,
  Fiber,
  Layer,
  Logger,
  LogLevel,
  Metric,
  Redacted,
  Schema,
  type Scope
} from "effect"
import * as PostgresStorage from "effect-idempotency/postgres"
import { randomBytes } from "node:crypto"

export const unique = () => `inbox_${randomBytes(6).toString("hex")}`

export class Declined extends Schema.TaggedError<Declined>()("Declined", { reason: Schema.String }) {}

export interface Setup extends PostgresStorage.Options {
  readonly client?: PgClient.PgClientConfig
}

// Far beyond what a busy machine needs. A test of one of these limits sets its own.
export const patient = { timeout: "60 seconds", wait: "60 seconds", grace: "60 seconds" } as const

export const client = (url: string, config: PgClient.PgClientConfig = {}) =>
  PgClient.layer({ url: Redacted.make(url), connectTimeout: "90 seconds", ...config })

/** Runs SQL as a handler does: on the worker's client, and in the current transaction if there is one. */
export const query = (text: string, ...params: Array<unknown>) =>
  Effect.flatMap(PgClient.PgClient, (sql) => sql.unsafe<Record<string, unknown>>(text, params).withoutTransform)

export const nested = <A, E, R>(body: Effect.Effect<A, E, R>) =>
  Effect.flatMap(PgClient.PgClient, (sql) => sql.withTransaction(body))

export const eventually = <E, R>(check: Effect.Effect<boolean, E, R>) =>
  Effect.repeat(
    Effect.tap(check, (holds) => (holds ? Effect.void : Effect.sleep("10 millis"))),
    { until: (holds) => holds }
  )

/** A place where a handler stops until the test opens it. */
export const makeGate = () => {
  const reached = Effect.unsafeMakeLatch()
  const opened = Effect.unsafeMakeLatch()
  return { pass: Effect.zipRight(reached.open, opened.await), reached: reached.await, open: opened.open }
}

/** The message of the defect that an effect must die of. */
export const defectOf = <A, E, R>(effect: Effect.Effect<A, E, R>) =>
  Effect.map(Effect.exit(effect), (exit) =>
    Exit.isFailure(exit) && Cause.isDie(exit.cause) ? String(Cause.squash(exit.cause)) : `no defect: ${exit}`
  )

/** Takes a whole pool at once, and dies if a connection is missing or inside a transaction. */
export const checkPool = (sql: PgClient.PgClient, size: number, within = 60_000) =>
  Effect.gen(function* () {
    const connections = yield* Effect.replicateEffect(sql.reserve, size).pipe(
      Effect.timeoutFail({ duration: within, onTimeout: () => new Error("A connection was leaked") })
    )
    for (const connection of connections) {
      const [[isFresh]] = yield* connection.executeValues("SELECT now() = statement_timestamp()", [])
      if (!isFresh) yield* Effect.fail(new Error("A connection came back inside a transaction"))
    }
  }).pipe(Effect.scoped, Effect.interruptible, Effect.orDie)

const makeWorld = (url: string, common: Setup) =>
  Effect.gen(function* () {
    const name = unique()
    const ledger = `public.${name}_ledger`
    const observer = yield* Layer.build(client(url, { maxConnections: 3 }))
    const observe = (text: string, ...params: Array<unknown>) => Effect.provide(query(text, ...params), observer)
    const column = (text: string) => Effect.map(observe(text), (rows) => rows.map((row) => Object.values(row)[0]))
    // No unique index, so that a second run would show.
    yield* observe(`CREATE TABLE ${ledger} (entry text COLLATE "C" NOT NULL)`)

    const pools: Array<Effect.Effect<void>> = []
    /** A Layer and a pool of its own, as another process would have. */
    const worker = (own: Setup = {}, at = url) =>
      Effect.gen(function* () {
        const config = { maxConnections: 3, applicationName: name, ...common.client, ...own.client }
        const storage = PostgresStorage.layer({ table: name, ...patient, ...common, ...own })
        const context = yield* Layer.build(Layer.provideMerge(storage, client(at, config)))
        pools.push(checkPool(Context.get(context, PgClient.PgClient), config.maxConnections))
        return <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.provide(effect, context)
      })

    const counted = (metric: string) =>
      Effect.map(Metric.snapshot, (pairs) =>
        pairs
          .filter(({ metricKey }) => metricKey.name === `idempotency_${metric}_total`)
          .filter(({ metricKey }) => metricKey.tags.some((tag) => tag.value === name))
          .reduce((sum, { metricState }) => sum + (metricState as unknown as { count: number }).count, 0)
      )

    /** Makes Postgres stop in a trigger, as `declare` creates it, until the Effect that this gives is run. */
    const stall = (declare: (execute: string) => string) =>
      Effect.gen(function* () {
        yield* observe(`CREATE TABLE ${name}_door ();
          CREATE FUNCTION ${name}_stall() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
          'BEGIN LOCK TABLE ${name}_door IN SHARE MODE; RETURN NULL; END';
          ${declare(`EXECUTE FUNCTION ${name}_stall()`)}`)
        const door = makeGate()
        const hold = nested(Effect.zipRight(query(`LOCK TABLE ${name}_door`), door.pass))
        const holder = yield* Effect.fork(Effect.provide(hold, observer))
        yield* door.reached
        return Effect.zipRight(door.open, Fiber.await(holder))
      })

    return {
      /** The name of the marker table, and a name for guards. */
      name,
      url,
      ledger,
      worker,
      observe,
      counted,
      stall,
      /** Stops each transaction that has written to the ledger in the middle of its COMMIT. */
      stallCommits: stall(
        (execute) =>
          `CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON ${ledger} INITIALLY DEFERRED FOR EACH ROW ${execute}`
      ),
      checkPools: Effect.suspend(() => Effect.all(pools)),
      write: (...entries: Array<string>) =>
        Effect.asVoid(query(`INSERT INTO ${ledger} SELECT unnest($1::text[])`, entries)),
      /** The committed entries, sorted. */
      entries: column(`SELECT entry FROM ${ledger} ORDER BY entry`),
      /** The committed markers' keys, sorted. */
      markers: column(`SELECT key FROM ${name} ORDER BY key`),
      /** Ends when this many duplicates have found their key in flight. */
      waiting: (count: number) => eventually(Effect.map(counted("in_flight"), (seen) => seen >= count)),
      /** Ends when this many of the workers' connections wait for this kind of event. */
      blockedOn: (event: "Lock" | "Timeout", count = 1) =>
        eventually(
          observe(
            "SELECT FROM pg_stat_activity WHERE starts_with(application_name, $1) AND wait_event_type = $2",
            name,
            event
          ).pipe(Effect.map((rows) => rows.length >= count))
        )
    }
  })

export type World = Effect.Effect.Success<ReturnType<typeof makeWorld>>
export type Body = (world: World) => Generator<never, unknown, never> | Generator<unknown, unknown, never>

/** A test on tables of its own, with one worker's services at hand. Every pool must be whole at its end. */
export const scenarioOn =
  (url: () => string, common: Setup = {}) =>
  (body: Body, setup: Setup = {}) =>
  () =>
    Effect.gen(function* () {
      const world = yield* makeWorld(url(), common)
      const first = yield* world.worker(setup)
      yield* first(Effect.gen(() => body(world) as Generator<never, unknown, never>))
      yield* world.checkPools
    }).pipe(
      (program: Effect.Effect<void, unknown, Scope.Scope>) => Effect.scoped(program),
      Logger.withMinimumLogLevel(LogLevel.None),
      Effect.runPromise
    )

export type Scenario = ReturnType<typeof scenarioOn>

export const ids = (count: number, prefix = "m") =>
  Array.from({ length: count }, (_, n) => `${prefix}${String(n).padStart(5, "0")}`)

export const messages = (...list: Array<string>) => list.map((id) => ({ id }))

export const tags = (exits: ReadonlyArray<Exit.Exit<unknown, unknown>>) =>
  exits.map((exit) => {
    if (Exit.isSuccess(exit)) return "ok"
    const error = Cause.squash(exit.cause)
    return Cause.isDie(exit.cause) ? "defect" : ((error as { _tag?: string })._tag ?? error)
  })
