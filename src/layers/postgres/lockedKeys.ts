import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import { beginWith } from "./beginWith.js"
import { arrayLiteral } from "./literal.js"
import { isLive } from "./schema.js"

// Small enough that the server is heard from well within the Layer's timeout.
const keysPerStatement = 64

// A DO block has no parameters and no result, so both travel in a setting. A timeout undoes the block's writes but not
// its variables, and the loop goes on from the next key.
const probe = (table: string, keys: ReadonlyArray<string>): string => `BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT FROM set_config('idempotency.probe', ${arrayLiteral(keys)}, true);
DO $probe$ DECLARE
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
END $probe$;
SELECT current_setting('idempotency.probe') AS locked; ROLLBACK`

type Results = ReadonlyArray<{ readonly rows: ReadonlyArray<{ readonly locked: string }> }>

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
  Effect.forEach(Arr.chunksOf(keys, keysPerStatement), (some) =>
    beginWith(connection, probe(table, some)).pipe(
      Effect.map((results) => {
        onProgress()
        const places = new Set((results as Results).at(-2)!.rows[0]!.locked.split(" ").map(Number))
        return some.filter((_, index) => places.has(index + 1))
      })
    )
  ).pipe(Effect.map((lists) => new Set(lists.flat())))
