import { PgClient } from "@effect/sql-pg/PgClient"
import * as Config from "effect/Config"
import type { ConfigError } from "effect/ConfigError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type { StorageError } from "../core/Errors.js"
import { describe, storageError } from "../core/failure.js"
import { timeoutOf } from "../core/limits.js"
import { type DurationInput, toMillis } from "../core/options.js"
import type { TransactionalBackend } from "../core/Transactions.js"
import { migrate, script } from "../sql/migrate.js"
import { parseTable } from "../sql/Table.js"
import { PostgresStorage } from "../sql/Transactions.js"
import * as Storage from "../Storage.js"
import { readOf } from "./postgres/apply.js"
import { makeBackend } from "./postgres/backend.js"
import { ownPool } from "./postgres/ownPool.js"
import { migrations } from "./postgres/schema.js"
import { sweep } from "./postgres/sweep.js"
import { makeReserve } from "./postgres/transactions.js"

export { type OwnTransaction, type PostgresStorage, transaction } from "../sql/Transactions.js"

/** The Postgres Layer's options. */
export interface Options extends Storage.Options {
  /** `name` or `schema.name`. Default `idempotency_keys`. */
  readonly table?: string | undefined
  /** Create or upgrade the table at start. With false, run `migrationSql()` yourself. Default true. */
  readonly migrate?: boolean | undefined
  /** How often expired rows are deleted. They stop counting on time either way. Default 10 seconds. */
  readonly sweepInterval?: DurationInput | undefined
}

const defaultTable = "idempotency_keys"

/**
 * Storage on Postgres, and the guard's own transactions. Besides the client's pool it opens up to three connections of
 * its own, so that claims are renewed however busy the handlers keep that pool.
 *
 * @example
 * PostgresStorage.layer().pipe(Layer.provideMerge(PgClient.layer({ url: Redacted.make(url) })))
 */
export const layer = (options: Options = {}): Layer.Layer<Storage.Storage | PostgresStorage, StorageError, PgClient> =>
  Layer.scopedContext(
    Effect.gen(function* () {
      const table = parseTable(options.table ?? defaultTable)
      const sweepInterval = toMillis("sweepInterval", options.sweepInterval ?? "10 seconds")
      const shared = yield* PgClient
      const located = yield* migrate(shared, migrations(table), options.migrate ?? true).pipe(
        Effect.mapError((cause) => storageError("start", "", cause))
      )
      const own = yield* ownPool(shared, table, timeoutOf(options))
      yield* sweep(own, table).pipe(
        Effect.catchAll((cause) =>
          Effect.annotateLogs(Effect.logWarning("Could not delete expired keys"), { detail: describe(cause) })
        ),
        Effect.delay(sweepInterval),
        Effect.forever,
        Effect.interruptible,
        Effect.forkScoped
      )
      const home = located.name.replaceAll('"', "")
      const keyPrefix = home === `public.${defaultTable}` ? "" : `${home}:`
      const reserve = makeReserve(shared, located)
      const backend: TransactionalBackend = { ...makeBackend(own, table), keyPrefix, reserve, readOf }
      const storage = yield* Storage.make(backend, options)
      return Context.add(Context.make(Storage.Storage, storage), PostgresStorage, storage)
    })
  )

/** `layer`, with options from `Config`. */
export const layerConfig = (
  options: Config.Config.Wrap<Options>
): Layer.Layer<Storage.Storage | PostgresStorage, StorageError | ConfigError, PgClient> =>
  Layer.unwrapEffect(Effect.map(Config.unwrap(options), layer))

/** The SQL that creates or upgrades the table, for your own migration tool. It is safe to run again. */
export const migrationSql = (options: Pick<Options, "table"> = {}): string =>
  script(migrations(parseTable(options.table ?? defaultTable)))
