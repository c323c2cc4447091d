import { PgClient } from "@effect/sql-pg/PgClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { watchTransactions } from "../compat/postgres.js"
import { toCount } from "../core/options.js"
import { checkText } from "../core/text.js"
import { migrate, type Migrations, type Need, requirePrivileges, script } from "../sql/migrate.js"
import { literal, queryOn } from "../sql/query.js"
import type { Table } from "../sql/Table.js"
import { type Lane, tableOf } from "./table.js"
import { version1, version2 } from "./versions.js"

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
export interface Settings {
  readonly source: string | undefined
  readonly maxPayloadBytes: number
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

/** What a relay must be allowed to do, beyond what enqueueing needs. */
const relayNeeds = ({ name, sibling }: Table): ReadonlyArray<Need> => [
  ["TABLE", name, "DELETE"],
  ["TABLE", sibling("claims"), "SELECT", "INSERT", "UPDATE", "DELETE"]
]

/** Every version of the outbox's tables. */
const migrations = (table: Table): Migrations => ({
  table,
  telltale: "refusals",
  steps: [
    {
      sql: version1(table).trimStart(),
      isDone: `EXISTS (SELECT FROM pg_trigger WHERE tgrelid = to_regclass('${table.name}') AND tgname = 'order_at_commit')`
    },
    {
      sql: version2(table).trimStart(),
      // By the function's text, which shows it if version 1's SQL has been run over this.
      isDone: `EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure('${table.sibling("order")}()') AND prosrc LIKE '%NEW.lane%')`
    }
  ],
  needs: ({ name, sibling }) => [
    ["TABLE", name, "SELECT", "INSERT", "UPDATE"],
    ["TABLE", sibling("sources"), "SELECT", "INSERT"],
    // Postgres reads a list as any one of them, and reading a sequence needs only one.
    ["SEQUENCE", sibling("asleep"), "USAGE, SELECT", "UPDATE"],
    ["FUNCTION", `${sibling("add")}(text, integer)`, "EXECUTE"],
    ["FUNCTION", `${sibling("lane_of")}(text, name)`, "EXECUTE"]
  ]
})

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
