import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, Logger, LogLevel, Redacted, Schema } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { randomUUID } from "node:crypto"
import pg from "pg"
import { waitUntil } from "../../scripts/servers/server.js"

export const client = (url: string, config: PgClient.PgClientConfig = {}) =>
  PgClient.layer({ url: Redacted.make(url), ...config })

export const freshTable = () => `outbox_${randomUUID().slice(0, 8)}`

export interface Setup extends Partial<Outbox.Options> {
  readonly client?: PgClient.PgClientConfig
}

/** Runs `body` on an outbox table of its own, which it gets by name. */
export const withOutbox = <A, E>(
  url: string,
  body: (table: string) => Effect.Effect<A, E, unknown>,
  setup: Setup = {}
) => {
  const table = setup.table ?? freshTable()
  const layer = Layer.provideMerge(Outbox.layer({ source: "shop", ...setup, table }), client(url, setup.client))
  const program = Effect.provide(Effect.scoped(body(table)), layer) as Effect.Effect<A, unknown>
  return Effect.runPromise(Logger.withMinimumLogLevel(program, LogLevel.None))
}

export const transaction = <A, E, R>(body: Effect.Effect<A, E, R>) =>
  Effect.flatMap(PgClient.PgClient, (sql) => sql.withTransaction(body))

export const query = (text: string) =>
  Effect.flatMap(PgClient.PgClient, (sql) => sql.unsafe<Record<string, unknown>>(text).withoutTransform)

/** A message whose id is its name. A name such as `a/1` has the ordering key `a`. */
export const messageOf = (id: string) => ({
  id,
  topic: "t",
  payload: id,
  orderingKey: id.includes("/") ? id.split("/")[0] : undefined
})

const enqueueAll = (names: ReadonlyArray<string>) => Outbox.enqueue(Schema.String, names.map(messageOf))

export const enqueue = (...names: Array<string>) => enqueueAll(names)

export const sendAll = (names: ReadonlyArray<string>) => transaction(enqueueAll(names))

export const send = (...names: Array<string>) => sendAll(names)

export const names = (prefix: string, count: number) => Array.from({ length: count }, (_, n) => `${prefix}${n}`)

/** A broker that records what it was offered and what it confirmed. */
export const makeBroker = (
  decide: (message: Outbox.Encoded) => Effect.Effect<unknown, unknown> = () => Effect.void
) => {
  const offered: Array<string> = []
  const confirmed: Array<string> = []
  const messages: Array<Outbox.Encoded> = []
  const layer = Outbox.layerPublisher((message) => {
    offered.push(message.id)
    return Effect.tap(decide(message), () => void (confirmed.push(message.id), messages.push(message)))
  })
  return { offered, confirmed, messages, layer }
}

export const refuse = (message = "refused") => Effect.fail(new Outbox.Unsendable({ message }))

export const quick = { minBackoff: "5 millis", maxBackoff: "20 millis", pollInterval: "20 millis" } as const

/** Starts a relay that lasts as long as the Scope. */
export const startRelay = (
  publisher: Layer.Layer<Outbox.Publisher, never, unknown>,
  options: Outbox.RelayOptions = quick
) => Layer.build(Layer.provide(Outbox.layerRelay(options), publisher))

/** A relay with a client of its own, which enqueues in this process cannot wake directly. */
export const startRemoteRelay = (
  url: string,
  table: string,
  publisher: Layer.Layer<Outbox.Publisher>,
  options: Outbox.RelayOptions
) => {
  const outbox = Layer.provide(
    Outbox.layer({ source: "shop", table }),
    client(url, { applicationName: table, maxConnections: 1 })
  )
  return startRelay(Layer.merge(publisher, Layer.orDie(outbox)), options)
}

/** One more service on a table, until the Scope closes. Gives a function that runs an Effect as that service. */
export const service = (table: string, source: string | null) =>
  Effect.map(
    Layer.build(Outbox.layer({ table, source })),
    (context) =>
      <A, E, R>(effect: Effect.Effect<A, E, R>) =>
        Effect.provide(effect, context)
  )

/** Enqueues one message with `enqueueWith`, in a transaction of a node-postgres client. */
export const sendWith = (url: string, options: Outbox.EnqueueOptions, id: string) =>
  Effect.acquireUseRelease(
    Effect.tap(Effect.succeed(new pg.Client(url)), (driver) => driver.connect().then(() => driver.query("BEGIN"))),
    (driver) =>
      Effect.tap(
        Outbox.enqueueWith(({ text, values }) => driver.query(text, values), Schema.String, messageOf(id), options),
        () => driver.query("COMMIT")
      ),
    (driver) => Effect.promise(() => driver.end())
  )

export const until = (what: string, condition: () => boolean) => Effect.promise(() => waitUntil(what, condition))

/** Repeats `check` until it holds. */
export const eventually = <E, R>(check: Effect.Effect<boolean, E, R>) =>
  Effect.repeat(
    Effect.tap(check, (holds) => (holds ? Effect.void : Effect.sleep("10 millis"))),
    { until: (holds) => holds }
  )

export const found = (text: string) => eventually(Effect.map(query(text), (rows) => rows.length > 0))

export const backlogIs = (size: number, parked = 0) =>
  eventually(Effect.map(Outbox.backlog, (backlog) => backlog.size === size && backlog.parked === parked))

/** The first arrivals of one key, in order. */
export const arrivals = (ids: ReadonlyArray<string>, key: string) =>
  [...new Set(ids)].filter((id) => id.startsWith(`${key}/`))
