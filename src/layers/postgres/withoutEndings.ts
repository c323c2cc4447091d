import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"

const ending = /^\s*(commit|end|abort|prepare\s+transaction|rollback(?!\s+(\w+\s+)?to\b))\b/i
// A script that wraps itself in a transaction.
const endsWithCommit = (text: string): boolean => /;\s*commit\s*;?$/i.test(text.trimEnd().slice(-32))

const reason =
  "the handler sent COMMIT or ROLLBACK, which only the guard may do. Use sql.withTransaction for a savepoint"

/** Refuses statements that would end the guard's transaction: its marker would commit for work that may yet fail. */
export const withoutEndings = (connection: Connection, onRefusal: (reason: string) => void): Connection => {
  const checked =
    <Rest extends Array<unknown>, A>(send: (text: string, ...rest: Rest) => Effect.Effect<A, SqlError>) =>
    (text: string, ...rest: Rest): Effect.Effect<A, SqlError> => {
      if (!ending.test(text) && !endsWithCommit(text)) return send.call(connection, text, ...rest)
      onRefusal(reason)
      return Effect.fail(new SqlError({ message: `The transaction has failed: ${reason}`, cause: undefined }))
    }
  return {
    execute: checked(connection.execute),
    executeRaw: checked(connection.executeRaw),
    executeValues: checked(connection.executeValues),
    executeUnprepared: checked(connection.executeUnprepared),
    executeStream: (...args) => connection.executeStream(...args)
  }
}
