import type { SqlClient } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { hangUpIfReadOnly } from "../../compat/hangUp.js"

export type Row = ReadonlyArray<string | null>

/**
 * Runs one statement outside any transaction. Rows are arrays of text, so name transforms and type parsers change nothing.
 * A statement without parameters runs at READ COMMITTED, whatever the server's default; its columns need distinct names.
 */
export type Query = (text: string, params?: ReadonlyArray<unknown>) => Effect.Effect<ReadonlyArray<Row>, SqlError>

type Results = ReadonlyArray<{ readonly rows: ReadonlyArray<object> }>

export const runOn = (connection: Connection, ...[text, params]: Parameters<Query>): ReturnType<Query> => {
  // Only a statement without parameters can share a round trip, and so a transaction, with another.
  const rows =
    params === undefined
      ? Effect.map(connection.executeRaw(`SET TRANSACTION ISOLATION LEVEL READ COMMITTED; ${text}`, []), (results) =>
          (results as Results)[1]!.rows.map(Object.values)
        )
      : connection.executeValues(text, params)
  return Effect.tapError(rows, (error) => hangUpIfReadOnly(connection, error)) as ReturnType<Query>
}

export const queryOn =
  (sql: SqlClient): Query =>
  (text, params) =>
    Effect.scoped(Effect.flatMap(sql.reserve, (connection) => runOn(connection, text, params)))
