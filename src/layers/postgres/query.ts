import type { SqlClient } from "@effect/sql/SqlClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"

export type Row = ReadonlyArray<string | null>

/** Runs one statement outside any transaction. Rows are arrays of text, so name transforms and type parsers change nothing. */
export type Query = (text: string, params: ReadonlyArray<unknown>) => Effect.Effect<ReadonlyArray<Row>, SqlError>

export const queryOn =
  (sql: SqlClient): Query =>
  (text, params) =>
    Effect.scoped(
      Effect.flatMap(sql.reserve, (connection) => connection.executeValues(text, params))
    ) as ReturnType<Query>
