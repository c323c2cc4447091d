import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { isCancellation } from "./errors.js"

/**
 * Sends statements that start with BEGIN and set a short `lock_timeout`. When that timeout races the lock's release,
 * Postgres can report a cancellation instead, so they are sent again.
 */
export const beginWith = (
  connection: Connection,
  text: string,
  retries: number = 2
): Effect.Effect<unknown, SqlError> =>
  Effect.catchAll(connection.executeRaw(text, []), (error) =>
    retries > 0 && isCancellation(error)
      ? Effect.zipRight(connection.executeRaw("ROLLBACK", []), beginWith(connection, text, retries - 1))
      : Effect.fail(error)
  )
