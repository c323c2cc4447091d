import { PgClient } from "@effect/sql-pg/PgClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { watchTransactions } from "../compat/postgres.js"
import { toCount } from "../core/options.js"
import { checkText } from "../core/text.js"
import { migrate, script } from "../sql/migrate.js"
import { requirePrivileges } from "../sql/privileges.js"
import { literal, queryOn } from "../sql/query.js"
import type { Table } from "../sql/Table.js"
import type { Encoding } from "./encode.js"
import { migrations, relayNeeds } from "./migrations.js"
import { type Lane, tableOf } from "./table.js"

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
export interface Service extends Settings, Lane {
  readonly sql: PgClient
  /** The wake-up calls of this process's relays. */
  readonly relays: Set<() => void>
  /** Fails if the role lacks what only a relay needs. */
  readonly mayRelay: Effect.Effect<void, SqlError>
}

/** An outbox table in Postgres. `Outbox.layer` provides it. */
export class Outbox extends Context.Tag("effect-idempotency/Outbox")<Outbox, Service>() {}

/**
 * The outbox, for enqueueing and operating. It publishes nothing until some process also runs `layerRelay` with the
 * same `source`. From its start on, concurrent savepoints take turns in every transaction of the client.
 */
export const layer = (options: Options): Layer.Layer<Outbox, SqlError, PgClient> =>
  Layer.effect(
    Outbox,
    Effect.gen(function* () {
      const settings = settingsOf(options)
      const sql = yield* PgClient
      const table = yield* migrate(sql, migrations(settings.table), options.migrate ?? true)
      const query = queryOn(sql)
      // Without a parameter, and so at READ COMMITTED: processes that start together must see the first one's lane.
      const [row] = yield* query(`SELECT ${table.sibling("lane_of")}(${literal(settings.source ?? "")}, NULL)::text`)
      yield* watchTransactions(sql)
      // Checked now, so that a relay with the privileges can start while Postgres is down.
      const check = requirePrivileges(query, relayNeeds(table))
      const mayRelay = (yield* Effect.isSuccess(check)) ? Effect.void : check
      return { ...settings, table, lane: Number(row?.[0]), sql, relays: new Set<() => void>(), mayRelay }
    })
  )

/** The SQL that creates or upgrades the outbox's tables, for your own migration tool. It is safe to run again. */
export const migrationSql = (options: Pick<Options, "table"> = {}): string => script(migrations(tableOf(options.table)))
