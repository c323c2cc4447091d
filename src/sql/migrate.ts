import type { SqlClient } from "@effect/sql/SqlClient"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { hasProperty } from "effect/Predicate"
import { type Need, requirePrivileges } from "./privileges.js"

/** A table's name, checked and quoted, from which the names of its indexes and functions derive. */
export interface Table {
  /** Quoted, with its schema if it has one. */
  readonly name: string
  /** Quoted. Without one, `search_path` decides. */
  readonly schema: string | undefined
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

const tableIn = (schema: string | undefined, table: string): Table => {
  const qualifier = schema === undefined ? "" : `${schema}.`
  return {
    name: `${qualifier}"${table}"`,
    schema,
    unqualified: `"${table}"`,
    sibling: (suffix) => `${qualifier}"${table}_${suffix}"`,
    index: (suffix) => `"${table}_${suffix}"`
  }
}

/** Reads `table` or `schema.table`, or throws an error that says what is allowed. */
export const parseTable = (input: string): Table => {
  const [, schema, table] = namePattern.exec(input) ?? []
  if (table === undefined || Buffer.byteLength(table) > maxNameBytes || Buffer.byteLength(schema ?? "") > 63) {
    throw new TypeError(
      `table must be "name" or "schema.name", of letters, digits, "_" and "-", the name at most ${maxNameBytes} bytes and the schema 63, not ${JSON.stringify(input)}`
    )
  }
  return tableIn(schema === undefined ? undefined : `"${schema}"`, table)
}

/** An existing table with its schema, which finds it whatever a caller does to `search_path`. */
export const locate = (sql: SqlClient, table: Table): Effect.Effect<Table, SqlError> =>
  Effect.map(
    sql.unsafe(
      "SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::regclass",
      [table.name]
    ).values,
    (rows) => tableIn(`"${String(rows[0]?.[0]).replaceAll('"', '""')}"`, String(rows[0]?.[1]))
  )

/** The SQL that makes one version of a table. */
export interface Step {
  readonly sql: string
  /** An SQL condition on the catalog: whether the step has been run. A dump can leave comments out, but not this. */
  readonly isDone: string
}

/** A table and the SQL that builds it. Step N makes version N, and steps are only ever appended. */
export interface Migrations {
  readonly table: Table
  /** A column that an application's own table of the same name would not have. */
  readonly telltale: string
  readonly steps: ReadonlyArray<Step>
  /** What the Layer's role must be allowed to do, given the table with its schema. */
  readonly needs: (table: Table) => ReadonlyArray<Need>
}

/**
 * PL/pgSQL that refuses a table found further down `search_path` than its first schema. Tenants whose paths end alike
 * may mean to share that table or to have one each, and either guess loses messages. The arguments are SQL for names.
 */
export const refuseToGuess = ({ unqualified }: Table, home: string, first: string): string => {
  const name = unqualified.slice(1, -1)
  return `IF ${home} <> ${first} THEN
    RAISE 'Table ${name} is in schema %, but search_path starts with %. Set the table option to "%.${name}" to share it, or to "%.${name}" for a separate one',
      ${home}, ${first}, ${home}, ${first};
  END IF;`
}

// Read from the setting, because `current_schemas` leaves out the schemas that the role may not use.
const searchPath = `ARRAY(
      SELECT to_regnamespace(CASE WHEN part[1] IN ('$user', '"$user"') THEN quote_ident(current_user) ELSE part[1] END)
      FROM regexp_matches(current_setting('search_path'), '(?:"[^"]+")+|[^",[:space:]]+', 'g') AS part
    )`

/** Raises unless the name leads to one table, which is ours and within the role's reach, or to none. */
const checkName = ({ table, telltale }: Migrations): string => `DO $$ DECLARE
  home name := (
    SELECT nspname FROM unnest(${table.schema === undefined ? searchPath : `ARRAY[to_regnamespace('${table.schema}')]`})
      WITH ORDINALITY AS path (schema, place)
    JOIN pg_namespace n ON n.oid = path.schema JOIN pg_class ON relnamespace = n.oid
    WHERE relname = '${table.unqualified.slice(1, -1)}' ORDER BY place LIMIT 1
  );
BEGIN
  IF home IS NULL THEN RETURN; END IF;
  IF NOT has_schema_privilege(home, 'USAGE') THEN
    RAISE 'The role lacks privileges. Run: GRANT USAGE ON SCHEMA % TO %;', quote_ident(home), quote_ident(current_user);
  END IF;
  ${table.schema === undefined ? refuseToGuess(table, "home", "current_schema()") : ""}
  IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('${table.name}') AND attname = '${telltale}') THEN
    RAISE 'Table ${table.name} exists and is not effect-idempotency''s: choose another with the table option';
  END IF;
END $$;`

// Release 0.1.0 reads the version from the table's comment, and would run its own step over a later one without it.
const mark = "effect-idempotency schema "

const unlessDone = ({ name }: Table, { isDone, sql }: Step, version: number): string => `DO $step$ BEGIN
IF ${isDone} THEN RETURN; END IF;
${sql}
IF starts_with(coalesce(obj_description('${name}'::regclass, 'pg_class'), '${mark}'), '${mark}') THEN
  COMMENT ON TABLE ${name} IS '${mark}${version}';
END IF;
END $step$;`

/** The SQL that takes a table from any version to the newest. Each step is one statement, so it is all or nothing. */
export const script = (migrations: Migrations): string =>
  [checkName(migrations), ...migrations.steps.map((step, at) => unlessDone(migrations.table, step, at + 1))].join("\n")

const refusal = (message: string): SqlError => new SqlError({ message, cause: undefined })

/** Postgres's own words, which `@effect/sql` keeps only in the cause. */
const reasonOf = ({ cause, message }: SqlError): string => (cause instanceof Error ? cause.message : message)

const upgrade = (sql: SqlClient, migrations: Migrations): Effect.Effect<unknown, SqlError> =>
  sql
    .withTransaction(
      Effect.all([
        // The script must see what the previous holder of the lock committed.
        sql.unsafe("SET TRANSACTION ISOLATION LEVEL READ COMMITTED"),
        sql.unsafe("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", [mark]),
        sql.unsafe(script(migrations)).raw
      ])
    )
    .pipe(Effect.catchIf(isDenied, (error) => explainDenial(sql, migrations.table, error)))

const isDenied = ({ cause }: SqlError): boolean => hasProperty(cause, "code") && cause.code === "42501"

const explainDenial = (sql: SqlClient, table: Table, error: SqlError): Effect.Effect<never, SqlError> =>
  Effect.flatMap(sql.unsafe("SELECT quote_ident(current_schema()), quote_ident(current_user)").values, ([row]) =>
    refusal(
      `The role may not create or upgrade table ${table.name} (${reasonOf(error)}). Run the SQL of migrationSql() as the table's owner, or start as that owner after GRANT CREATE, USAGE ON SCHEMA ${table.schema ?? row?.[0]} TO ${row?.[1]};`
    )
  )

/**
 * Brings a table to the newest version, or with `apply` off fails if it is behind, and checks that the role may use it.
 * Gives the table with its schema. An up-to-date table costs a few reads of the catalog, and no lock.
 */
export const migrate = (sql: SqlClient, migrations: Migrations, apply: boolean): Effect.Effect<Table, SqlError> =>
  Effect.gen(function* () {
    const { needs, steps, table } = migrations
    const encoding = String((yield* sql.unsafe("SHOW server_encoding").values)[0]?.[0])
    if (encoding !== "UTF8" && encoding !== "SQL_ASCII") {
      return yield* refusal(
        `The database's encoding is ${encoding}, which cannot hold every key and result: use a UTF8 database`
      )
    }
    yield* sql.unsafe(checkName(migrations))
    const isCurrent = sql.unsafe(`SELECT WHERE ${steps.map((step) => step.isDone).join(" AND ")}`).values.pipe(
      Effect.map((rows) => rows.length > 0),
      Effect.catchIf(isDenied, (error) => explainDenial(sql, table, error))
    )
    if (!(yield* isCurrent)) {
      if (!apply) {
        return yield* refusal(
          `Table ${table.name} is missing or out of date, and migrate is off: run the SQL of migrationSql()`
        )
      }
      yield* upgrade(sql, migrations)
    }
    const located = yield* locate(sql, table)
    yield* requirePrivileges(sql, needs(located))
    return located
  }).pipe(Effect.mapError((error) => new SqlError({ message: reasonOf(error), cause: error.cause })))
