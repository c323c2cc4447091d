import type { SqlClient } from "@effect/sql/SqlClient"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"

/** A table's name, checked and quoted, from which the names of its indexes and functions derive. */
export interface Table {
  /** Quoted, with its schema if it has one. */
  readonly name: string
  /** Quoted, without its schema. */
  readonly unqualified: string
  /** A function or table beside this one. */
  readonly sibling: (suffix: string) => string
  /** An index on this table: Postgres refuses a schema there. */
  readonly index: (suffix: string) => string
}

const namePattern = /^(?:([\p{L}\p{M}\p{N}_-]+)\.)?([\p{L}\p{M}\p{N}_-]+)$/u
// Postgres silently cuts names at 63 bytes, and suffixes need room.
const maxNameBytes = 48

const tableIn = (qualifier: string, table: string): Table => ({
  name: `${qualifier}"${table}"`,
  unqualified: `"${table}"`,
  sibling: (suffix) => `${qualifier}"${table}_${suffix}"`,
  index: (suffix) => `"${table}_${suffix}"`
})

/** Reads `table` or `schema.table`, or throws an error that says what is allowed. */
export const parseTable = (input: string): Table => {
  const [, schema, table] = namePattern.exec(input) ?? []
  if (table === undefined || Buffer.byteLength(table) > maxNameBytes || Buffer.byteLength(schema ?? "") > 63) {
    throw new TypeError(
      `table must be "name" or "schema.name", of letters, digits, "_" and "-", the name at most ${maxNameBytes} bytes and the schema 63, not ${JSON.stringify(input)}`
    )
  }
  return tableIn(schema === undefined ? "" : `"${schema}".`, table)
}

/** An existing table with its schema, which finds it whatever a caller does to `search_path`. */
export const locate = (sql: SqlClient, table: Table): Effect.Effect<Table, SqlError> =>
  Effect.map(
    sql.unsafe(
      "SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::regclass",
      [table.name]
    ).values,
    (rows) => tableIn(`"${String(rows[0]?.[0]).replaceAll('"', '""')}".`, String(rows[0]?.[1]))
  )

/** A table and the SQL that builds it. Step N makes version N; steps are only ever appended, and safe to repeat. */
export interface Migrations {
  readonly table: Table
  /** A column that an application's own table of the same name would not have. */
  readonly telltale: string
  readonly steps: ReadonlyArray<string>
}

// The version lives in the table's comment, so SQL run by the user's own tool leaves the same mark as ours.
const mark = "effect-idempotency schema "

const refuseForeignTable = ({ table, telltale }: Migrations): string => `DO $$ BEGIN
  IF to_regclass('${table.name}') IS NOT NULL
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('${table.name}') AND attname = '${telltale}')
  THEN RAISE 'Table ${table.name} exists and is not effect-idempotency''s: choose another with the table option';
  END IF;
END $$;`

/** The SQL that takes a table from version `from` to the newest. */
export const script = (migrations: Migrations, from: number = 0): string => {
  const { steps, table } = migrations
  return [
    refuseForeignTable(migrations),
    ...steps.slice(from),
    `COMMENT ON TABLE ${table.name} IS '${mark}${steps.length}';`
  ].join("\n")
}

const installedVersion = (sql: SqlClient, table: Table): Effect.Effect<number, SqlError> =>
  sql.unsafe("SELECT obj_description(to_regclass($1), 'pg_class')", [table.name]).values.pipe(
    Effect.map((rows) => String(rows[0]?.[0])),
    Effect.map((comment) => (comment.startsWith(mark) ? Number.parseInt(comment.slice(mark.length)) : 0))
  )

/**
 * Brings a table to the newest version, or with `apply` off fails if it is behind. An up-to-date table costs two reads
 * and no lock: even `CREATE INDEX IF NOT EXISTS` would wait behind writers.
 */
export const migrate = (sql: SqlClient, migrations: Migrations, apply: boolean): Effect.Effect<void, SqlError> =>
  Effect.gen(function* () {
    const { steps, table } = migrations
    const encoding = String((yield* sql.unsafe("SHOW server_encoding").values)[0]?.[0])
    if (encoding !== "UTF8" && encoding !== "SQL_ASCII") {
      const message = `The database's encoding is ${encoding}, which cannot hold every key and result: use a UTF8 database`
      return yield* new SqlError({ message, cause: undefined })
    }
    if ((yield* installedVersion(sql, table)) >= steps.length) return
    if (!apply) {
      const message = `Table ${table.name} is missing or out of date, and migrate is off: run the SQL of migrationSql()`
      return yield* new SqlError({ message, cause: undefined })
    }
    yield* sql.withTransaction(
      Effect.gen(function* () {
        // The second read must see what the previous holder of the lock committed.
        yield* sql.unsafe("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        yield* sql.unsafe("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", [mark])
        const version = yield* installedVersion(sql, table)
        if (version < steps.length) yield* sql.unsafe(script(migrations, version)).raw
      })
    )
  })
