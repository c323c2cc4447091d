import type { Migrations } from "../../sql/migrate.js"
import type { Table } from "../../sql/Table.js"

/** Whether the row `r` still counts at `at`. */
export const isLive = (at: string): string => `coalesce(r.lapses_at, r.expires_at, 'infinity') > ${at}`

/** The advisory lock that every writer of a key takes first, and never waits for. */
export const lockOf = (table: Table, key: string): string =>
  `hashtextextended(${key}, '${table.name}'::regclass::oid::bigint)`

// Subscripts, because unnesting several arrays together costs more to set up than a small batch costs to run.
const everyIndex = "generate_series(1, cardinality(keys)) i"

// Advisory locks last until COMMIT and fill a table that the whole server shares. Past that table's allowance for one
// connection, the uncommitted rows are the only locks, and a rival gives up after a short wait.
const mayMark = (table: Table, key: string = "keys[i]"): string =>
  `(cardinality(keys) > 64 OR pg_try_advisory_xact_lock(${lockOf(table, key)}))`

const millis = (interval: string): string => `round(extract(epoch FROM ${interval}) * 1000)`

// "<index>|<state>|<owner>|<fingerprint>|<rest>": the outcome if processed, "<age>|<time left>" if in flight.
const line = `i || CASE
          WHEN r.format <> 1 THEN '|u|||'
          WHEN r.outcome IS NOT NULL THEN concat('|p|', r.owner, '|', r.fingerprint, '|', r.outcome)
          ELSE concat('|c|', r.owner, '|', r.fingerprint, '|', ${millis("at - r.since")}, '|', ${millis("r.lapses_at - at")})
        END`

const ownClaim = (owner: string): string => `(r.owner = ${owner} AND r.outcome IS NULL AND r.format = 1)`

/**
 * A claim's expiry has its own, unindexed column, so that renewing or confirming a row can leave the indexes alone.
 *
 * `apply` runs a batch: claims (c), confirms (p), releases (r), and reads (-) for a key's second operation. It returns a
 * line for each operation that may not have been accepted. It is a function because that keeps its plans, even through
 * PgBouncer, and gives each step a fresh snapshot. The settings stop a plan made for an empty table from outliving it.
 *
 * `mark` opens the guard's own transaction, and answers in the same lines. It writes before it reads, so that under
 * SERIALIZABLE first runs of different keys do not conflict.
 */
const version1 = (table: Table): string => `CREATE TABLE IF NOT EXISTS ${table.name} (
  since timestamptz NOT NULL,
  lapses_at timestamptz,
  expires_at timestamptz,
  format smallint NOT NULL DEFAULT 1,
  key text COLLATE "C" PRIMARY KEY,
  owner text NOT NULL,
  holder text,
  fingerprint text,
  outcome text
) WITH (vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS ${table.index("expiry")} ON ${table.name} (expires_at) WHERE expires_at IS NOT NULL;
CREATE OR REPLACE FUNCTION ${table.sibling("apply")}(
  kinds "char"[], keys text[], owners text[], fingerprints text[], bodies text[], lifetimes float8[]
) RETURNS text[] LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  at timestamptz := clock_timestamp();
  lines text[];
  unanswered int[];
  written bigint;
  deleted bigint := 0;
  setting text;
BEGIN
  -- Duplicates are answered by a plain read, which locks nothing and leaves nothing to flush.
  SELECT array_agg(line) FILTER (WHERE line IS NOT NULL), array_agg(i) FILTER (WHERE line IS NULL) INTO lines, unanswered
  FROM (
    SELECT i, CASE WHEN kinds[i] IN ('c', '-') THEN (
        SELECT ${line}
        FROM ${table.name} r WHERE r.key = keys[i] AND ${isLive("at")} AND NOT ${ownClaim("owners[i]")}
      ) END AS line
    FROM ${everyIndex}
    OFFSET 0
  ) answers;
  IF unanswered IS NULL THEN RETURN lines; END IF;

  -- Only a session that takes no advisory lock, such as an operator's, can make the writes wait.
  setting := set_config('lock_timeout', '50ms', true);
  INSERT INTO ${table.name} AS r (since, lapses_at, expires_at, key, owner, holder, fingerprint, outcome)
  SELECT at,
    CASE kinds[i] WHEN 'c' THEN at + lifetimes[i] * interval '1 ms' END,
    CASE kinds[i] WHEN 'p' THEN at + lifetimes[i] * interval '1 ms' END,
    keys[i], owners[i], CASE kinds[i] WHEN 'c' THEN bodies[i] END, fingerprints[i], CASE kinds[i] WHEN 'p' THEN bodies[i] END
  FROM unnest(unanswered) i
  WHERE CASE WHEN kinds[i] IN ('c', 'p') THEN pg_try_advisory_xact_lock(${lockOf(table, "keys[i]")}) END
  ON CONFLICT (key) DO UPDATE SET
    since = CASE WHEN excluded.outcome IS NULL AND r.lapses_at > at THEN r.since ELSE at END,
    lapses_at = excluded.lapses_at, expires_at = excluded.expires_at, format = 1, owner = excluded.owner,
    holder = excluded.holder, fingerprint = excluded.fingerprint, outcome = excluded.outcome
  WHERE ${ownClaim("excluded.owner")} OR NOT ${isLive("at")};
  GET DIAGNOSTICS written = ROW_COUNT;

  IF 'r' = ANY (kinds) THEN
    DELETE FROM ${table.name} r
    WHERE r.key = ANY (ARRAY(
      SELECT keys[i] FROM ${everyIndex}
      WHERE CASE WHEN kinds[i] = 'r' THEN pg_try_advisory_xact_lock(${lockOf(table, "keys[i]")}) END
    )) AND ${ownClaim("owners[array_position(keys, r.key)]")};
    GET DIAGNOSTICS deleted = ROW_COUNT;
  END IF;
  IF written + deleted = cardinality(unanswered) THEN RETURN lines; END IF;

  -- Some were refused or locked out. What their rows hold now says which.
  RETURN lines || ARRAY(
    SELECT coalesce((
        SELECT ${line}
        FROM ${table.name} r WHERE r.key = keys[i] AND ${isLive("at")}
      ), i || '|-|||')
    FROM unnest(unanswered) i
  );
END $$;
CREATE OR REPLACE FUNCTION ${table.sibling("mark")}(keys text[], owners text[], fingerprints text[])
RETURNS text[] LANGUAGE plpgsql SET lock_timeout = '20ms' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  at timestamptz := clock_timestamp();
  written bigint;
BEGIN
  INSERT INTO ${table.name} (since, key, owner, fingerprint, outcome)
  SELECT at, keys[i], owners[i], fingerprints[i], '' FROM ${everyIndex}
  WHERE ${mayMark(table)}
  ON CONFLICT (key) DO NOTHING;
  GET DIAGNOSTICS written = ROW_COUNT;
  IF written = cardinality(keys) THEN RETURN NULL; END IF;

  UPDATE ${table.name} r
  SET since = at, lapses_at = NULL, expires_at = NULL, format = 1, owner = owners[array_position(keys, r.key)],
    holder = NULL, fingerprint = fingerprints[array_position(keys, r.key)], outcome = ''
  WHERE r.key = ANY (keys) AND CASE WHEN NOT ${isLive("at")} THEN ${mayMark(table, "r.key")} END;

  RETURN ARRAY(
    SELECT line FROM (
      SELECT coalesce((
          SELECT CASE WHEN r.owner = owners[i] THEN '' ELSE ${line} END
          FROM ${table.name} r WHERE r.key = keys[i] AND ${isLive("at")}
        ), i || '|-|||') AS line
      FROM ${everyIndex}
      OFFSET 0
    ) answers WHERE line <> ''
  );
END $$;`

const markOf = (table: Table): string => `${table.sibling("mark")}(text[], text[], text[])`

/** Every version of the keys' table. */
export const migrations = (table: Table): Migrations => ({
  table,
  telltale: "lapses_at",
  steps: [
    {
      sql: version1(table),
      // Functions that were made under a name without a schema find the table by search_path, which must lead to it.
      isDone: `to_regclass('${table.name}') IS NOT NULL AND EXISTS (
        SELECT FROM pg_proc WHERE oid = to_regprocedure('${markOf(table)}')
          AND (to_regclass('${table.unqualified}') = to_regclass('${table.name}') OR strpos(prosrc, '${table.name}') > 0)
      )`
    }
  ],
  needs: (located) => [
    ["TABLE", located.name, "SELECT", "INSERT", "UPDATE", "DELETE"],
    ["FUNCTION", `${located.sibling("apply")}("char"[], text[], text[], text[], text[], float8[])`, "EXECUTE"],
    ["FUNCTION", markOf(located), "EXECUTE"]
  ]
})
