import { PgClient } from "@effect/sql-pg/PgClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { toCount } from "../internal/options.js"
import { withoutTransaction } from "../internal/sqlContext.js"
import { checkText } from "../internal/text.js"
import { locate, migrate, script, type Table } from "../layers/postgres/migrate.js"
import type { Encoding } from "./encode.js"
import { migrations, tableOf } from "./table.js"

/** Where and how messages are enqueued. */
export interface EnqueueOptions {
  /**
   * This service's name. A relay publishes only what was enqueued under its own source, so services can share a table.
   * It is also the `source` of messages that name none. `null` leaves that field out, and counts as one more source.
   */
  readonly source: string | null
  /** `"name"` or `"schema.name"`. Default: `"idempotency_outbox"`. */
  readonly table?: string | undefined
  /** The largest payload, as UTF-8 JSON. Keep it below your broker's limit. Default: 1,000,000. */
  readonly maxPayloadBytes?: number | undefined
}

/** The options of `Outbox.layer`. */
export interface Options extends EnqueueOptions {
  /** Create and upgrade the tables at start. With `false`, the Layer fails until `migrationSql` was run. Default: `true`. */
  readonly migrate?: boolean | undefined
}

/** `EnqueueOptions`, checked. */
export interface Settings extends Encoding {
  readonly table: Table
}

/** Checks the options, or throws an error that names the bad one. */
export const settingsOf = (options: EnqueueOptions | undefined): Settings => {
  if (options?.source === undefined) {
    throw new TypeError(
      "source is required: give this service's name, which keeps its messages from other services' relays, or null"
    )
  }
  return {
    table: tableOf(options.table),
    source: options.source === null ? undefined : checkText("source", options.source),
    maxPayloadBytes: toCount("maxPayloadBytes", options.maxPayloadBytes ?? 1_000_000)
  }
}

/** What this module's functions share. */
export interface Service extends Settings {
  readonly sql: PgClient
  /** The wake-up calls of this process's relays. */
  readonly relays: Set<() => void>
}

/** An outbox table in Postgres. `Outbox.layer` provides it. */
export class Outbox extends Context.Tag("effect-idempotency/Outbox")<Outbox, Service>() {}

/** The outbox, for enqueueing and operating. It publishes nothing until some process also runs `layerRelay`. */
export const layer = (options: Options): Layer.Layer<Outbox, SqlError, PgClient> =>
  Layer.effect(
    Outbox,
    Effect.gen(function* () {
      const settings = settingsOf(options)
      const sql = yield* PgClient
      // A Layer that is built inside a transaction must not lose its tables to a rollback.
      const table = yield* migrate(sql, migrations(settings.table), options.migrate ?? true).pipe(
        Effect.zipRight(locate(sql, settings.table)),
        Effect.mapInputContext(withoutTransaction<never>)
      )
      return { ...settings, table, sql, relays: new Set() }
    })
  )

/** The SQL that creates or upgrades the outbox's tables, for your own migration tool. It is safe to run again. */
export const migrationSql = (options: Pick<Options, "table"> = {}): string => script(migrations(tableOf(options.table)))
