import type { SqlClient } from "@effect/sql/SqlClient"
import { type Connection, type Rows, withConnection } from "../compat/postgres.js"

/**
 * Runs SQL outside the caller's transaction. Without `params` it may be a list of statements, which run as one
 * transaction at READ COMMITTED, whatever the server's default. No lock outlasts the one round trip.
 */
export interface Query {
  (text: string, params: ReadonlyArray<unknown>): Rows
  (statements: string | ReadonlyArray<string>): Rows
}

/** A `Query`, given a way to borrow a connection for each call. */
export const queryOver =
  (useConnection: (use: (connection: Connection) => Rows) => Rows): Query =>
  (text: string | ReadonlyArray<string>, params?: ReadonlyArray<unknown>) =>
    useConnection(({ run, runAll }) =>
      params ? run(text as string, params) : runAll(["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", text].flat())
    )

/** A `Query` on a client's pool. */
export const queryOn = (sql: SqlClient): Query => queryOver((use) => withConnection(sql, use))

/**
 * Text without NUL as SQL, for statements that share a round trip and so cannot have parameters. An E string reads the
 * same whatever the server's settings.
 */
export const literal = (text: string): string => `E'${text.replace(/['\\]/g, "$&$&")}'`

/** A `literal` that holds an array. */
export const arrayLiteral = (cells: ReadonlyArray<string | number | null | undefined>): string => {
  const items = cells.map((cell) => (cell == null ? "NULL" : `"${String(cell).replace(/["\\]/g, "\\$&")}"`))
  return literal(`{${items.join(",")}}`)
}
