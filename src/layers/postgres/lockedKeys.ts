import type { SqlError } from "@effect/sql/SqlError"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import { type Connection, type Rows, withSqlState } from "../../compat/postgres.js"
import { arrayLiteral } from "../../sql/query.js"
import { isLive } from "./schema.js"

/**
 * Sends statements that start with BEGIN and set a short `lock_timeout`. When that timeout races the lock's release,
 * Postgres can report a cancellation (57014) instead, so they are sent again.
 */
export const beginWith = (connection: Connection, statements: ReadonlyArray<string>, retries: number = 2): Rows =>
  Effect.catchAll(connection.runAll(statements), (error) =>
    retries > 0 && withSqlState(error, "57014")
      ? Effect.zipRight(connection.run("ROLLBACK"), beginWith(connection, statements, retries - 1))
      : Effect.fail(error)
  )

// Small enough that the server is heard from well within the Layer's timeout.
const keysPerStatement = 64

// A DO block has no parameters and no result, so both travel in a setting. A timeout undoes the block's writes but not
// its variables, and the loop goes on from the next key.
const probe = (table: string): string => `DO $probe$ DECLARE
  keys text[] := current_setting('idempotency.probe');
  locked int[] := '{}';
  i int := 0;
BEGIN
  SET LOCAL enable_seqscan = off;
  SET LOCAL lock_timeout = '1ms';
  WHILE i < cardinality(keys) LOOP
    BEGIN
      WHILE i < cardinality(keys) LOOP
        i := i + 1;
        INSERT INTO ${table} (since, key, owner) VALUES (now(), keys[i], '') ON CONFLICT (key) DO NOTHING;
        IF NOT FOUND THEN
          PERFORM FROM ${table} r WHERE r.key = keys[i] AND NOT ${isLive("now()")} FOR UPDATE NOWAIT;
        END IF;
      END LOOP;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN locked := locked || i;
    END;
  END LOOP;
  PERFORM set_config('idempotency.probe', array_to_string(locked, ' '), true);
END $probe$`

/**
 * Which keys other transactions are writing. A large batch takes no advisory locks, and Postgres reveals an uncommitted
 * row only by making a writer wait, so each locked key costs the shortest wait there is: a millisecond.
 */
export const lockedKeys = (
  connection: Connection,
  table: string,
  keys: ReadonlyArray<string>,
  onProgress: () => void
): Effect.Effect<ReadonlySet<string>, SqlError> =>
  Effect.gen(function* () {
    const locked = new Set<string>()
    for (const some of Arr.chunksOf(keys, keysPerStatement)) {
      const [row] = yield* beginWith(connection, [
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        `SELECT FROM set_config('idempotency.probe', ${arrayLiteral(some)}, true)`,
        probe(table),
        "SELECT current_setting('idempotency.probe')",
        "ROLLBACK"
      ])
      onProgress()
      for (const place of row?.[0]?.match(/\d+/g) ?? []) locked.add(some[Number(place) - 1]!)
    }
    return locked
  })
