import type { SqlClient } from "@effect/sql/SqlClient"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { checkClient, refusal, withSqlState } from "../compat/postgres.js"
import { type Query, queryOn } from "./query.js"
import { type Table, tableIn } from "./Table.js"

/** What a role must be allowed to do with one object. A function's name has its argument types. */
export type Need = readonly [kind: "TABLE" | "SEQUENCE" | "FUNCTION", name: string, ...privileges: Array<string>]

/** The SQL that makes one version of a table. */
export interface Step {
  readonly sql: string
  /** An SQL condition on the catalog: whether the step has been run. Not the table's comment, which a dump can omit. */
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
END $$`

// Release 0.1.0 reads the version from the table's comment, and would run its own step over a later one without it.
const mark = "effect-idempotency schema "

const unlessDone = ({ name }: Table, { isDone, sql }: Step, version: number): string => `DO $step$ BEGIN
IF ${isDone} THEN RETURN; END IF;
${sql}
IF starts_with(coalesce(obj_description('${name}'::regclass, 'pg_class'), '${mark}'), '${mark}') THEN
  COMMENT ON TABLE ${name} IS '${mark}${version}';
END IF;
END $step$`

/** Each step is one statement, so it is all or nothing. */
const statementsOf = (migrations: Migrations): ReadonlyArray<string> => [
  checkName(migrations),
  ...migrations.steps.map((step, at) => unlessDone(migrations.table, step, at + 1))
]

/** The SQL that takes a table from any version to the newest. */
export const script = (migrations: Migrations): string => `${statementsOf(migrations).join(";\n")};`

/** Postgres's own words, which `@effect/sql` keeps only in the cause. */
const reasonOf = ({ cause, message }: SqlError): string => (cause instanceof Error ? cause.message : message)

const explainDenial = (query: Query, table: Table, error: SqlError): Effect.Effect<never, SqlError> =>
  Effect.flatMap(query("SELECT quote_ident(current_schema()), quote_ident(current_user)", []), ([row]) =>
    refusal(
      `The role may not create or upgrade table ${table.name} (${reasonOf(error)}). Run the SQL of migrationSql() as the table's owner, or start as that owner after GRANT CREATE, USAGE ON SCHEMA ${table.schema ?? row?.[0]} TO ${row?.[1]};`
    )
  )

const upgrade = (query: Query, migrations: Migrations, mayChange: boolean): Effect.Effect<void, SqlError> =>
  Effect.gen(function* () {
    const { steps, table } = migrations
    const ifCurrent = yield* query(`SELECT WHERE ${steps.map((step) => step.isDone).join(" AND ")}`)
    if (ifCurrent.length > 0) return
    const outOfDate = `Table ${table.name} is missing or out of date, and migrate is off: run the SQL of migrationSql()`
    if (!mayChange) return yield* refusal(outOfDate)
    yield* query([`SELECT pg_advisory_xact_lock(hashtextextended('${mark}', 0))`, ...statementsOf(migrations)])
  }).pipe(
    Effect.catchAll((error) => (withSqlState(error, "42501") ? explainDenial(query, migrations.table, error) : error))
  )

/** Fails with the GRANT statements that the client's role is missing. */
export const requirePrivileges = (query: Query, needs: ReadonlyArray<Need>): Effect.Effect<void, SqlError> =>
  Effect.gen(function* () {
    const asked = needs.flatMap(([kind, name, ...privileges]) => privileges.map((each) => ({ kind, name, each })))
    const missing = yield* query(
      `SELECT kind, name, string_agg(each, ', '), quote_ident(current_user)
       FROM json_to_recordset($1::json) AS need (kind text, name text, each text)
       WHERE NOT CASE kind
         WHEN 'TABLE' THEN has_table_privilege(name, each)
         WHEN 'SEQUENCE' THEN has_sequence_privilege(name, each)
         ELSE has_function_privilege(name, each)
       END GROUP BY 1, 2 ORDER BY 1, 2`,
      [JSON.stringify(asked)]
    )
    if (missing.length === 0) return
    // GRANT needs no argument types, and StorageError cuts a long message short.
    const grants = missing.map(
      ([kind, name, privileges, role]) =>
        `GRANT ${privileges} ON ${kind} ${String(name).replace(/\([^(]*\)$/, "")} TO ${role};`
    )
    return yield* refusal(`The role lacks privileges. Run: ${grants.join(" ")}`)
  })

/**
 * What a SQL Layer does at start. It checks the client, brings the table to its newest version (or fails, without
 * `mayChange`), and checks that the role may use it. An up-to-date table costs a few reads of the catalog, and no lock.
 * Gives the table with its schema, which finds it whatever a caller does to `search_path`.
 */
export const migrate = (sql: SqlClient, migrations: Migrations, mayChange: boolean): Effect.Effect<Table, SqlError> =>
  Effect.gen(function* () {
    yield* checkClient(sql)
    const query = queryOn(sql)
    const encoding = (yield* query("SHOW server_encoding", []))[0]?.[0]
    if (encoding !== "UTF8" && encoding !== "SQL_ASCII") {
      return yield* refusal(
        `The database's encoding is ${encoding}, which cannot hold every key and result: use a UTF8 database`
      )
    }
    yield* query(checkName(migrations))
    yield* upgrade(query, migrations, mayChange)
    const [row] = yield* query(
      "SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::regclass",
      [migrations.table.name]
    )
    const located = tableIn(`"${String(row?.[0]).replaceAll('"', '""')}"`, String(row?.[1]))
    yield* requirePrivileges(query, migrations.needs(located))
    return located
  }).pipe(Effect.mapError((error) => new SqlError({ message: reasonOf(error), cause: error.cause })))
