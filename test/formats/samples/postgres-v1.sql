DO $$ BEGIN
  IF to_regclass('"idempotency_keys"') IS NOT NULL
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('"idempotency_keys"') AND attname = 'lapses_at')
  THEN RAISE 'Table "idempotency_keys" exists and is not effect-idempotency''s: choose another with the table option';
  END IF;
END $$;
CREATE TABLE IF NOT EXISTS "idempotency_keys" (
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
CREATE INDEX IF NOT EXISTS "idempotency_keys_expiry" ON "idempotency_keys" (expires_at) WHERE expires_at IS NOT NULL;
CREATE OR REPLACE FUNCTION "idempotency_keys_apply"(
  kinds "char"[], keys text[], owners text[], fingerprints text[], bodies text[], lifetimes float8[]
) RETURNS text[] LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  at timestamptz := clock_timestamp();
  lines text[];
  unanswered bigint[];
  written bigint;
  deleted bigint := 0;
  setting text;
BEGIN
  -- Duplicates are answered by a plain read, which locks nothing and leaves nothing to flush.
  SELECT array_agg(line) FILTER (WHERE line IS NOT NULL), array_agg(i) FILTER (WHERE line IS NULL) INTO lines, unanswered
  FROM (
    SELECT op.i, CASE WHEN op.kind IN ('c', '-') THEN (
        SELECT op.i || CASE
          WHEN r.format <> 1 THEN '|u|||'
          WHEN r.outcome IS NOT NULL THEN concat('|p|', r.owner, '|', r.fingerprint, '|', r.outcome)
          ELSE concat('|c|', r.owner, '|', r.fingerprint, '|', round(extract(epoch FROM at - r.since) * 1000), '|', round(extract(epoch FROM r.lapses_at - at) * 1000))
        END
        FROM "idempotency_keys" r WHERE r.key = op.key AND coalesce(r.lapses_at, r.expires_at, 'infinity') > at AND NOT (r.owner = op.owner AND r.outcome IS NULL AND r.format = 1)
      ) END AS line
    FROM unnest(kinds, keys, owners, fingerprints, bodies, lifetimes)
      WITH ORDINALITY AS op(kind, key, owner, fingerprint, body, lifetime, i)
    OFFSET 0
  ) answers;
  IF unanswered IS NULL THEN RETURN lines; END IF;

  -- Only a session that takes no advisory lock, such as an operator's, can make the writes wait.
  setting := set_config('lock_timeout', '50ms', true);
  INSERT INTO "idempotency_keys" AS r (since, lapses_at, expires_at, key, owner, holder, fingerprint, outcome)
  SELECT at,
    CASE op.kind WHEN 'c' THEN at + op.lifetime * interval '1 ms' END,
    CASE op.kind WHEN 'p' THEN at + op.lifetime * interval '1 ms' END,
    op.key, op.owner, CASE op.kind WHEN 'c' THEN op.body END, op.fingerprint, CASE op.kind WHEN 'p' THEN op.body END
  FROM unnest(kinds, keys, owners, fingerprints, bodies, lifetimes)
      WITH ORDINALITY AS op(kind, key, owner, fingerprint, body, lifetime, i)
  WHERE CASE WHEN op.kind IN ('c', 'p') AND op.i = ANY (unanswered) THEN pg_try_advisory_xact_lock(hashtextextended(op.key, '"idempotency_keys"'::regclass::oid::bigint)) END
  ON CONFLICT (key) DO UPDATE SET
    since = CASE WHEN excluded.outcome IS NULL AND r.lapses_at > at THEN r.since ELSE at END,
    lapses_at = excluded.lapses_at, expires_at = excluded.expires_at, format = 1, owner = excluded.owner,
    holder = excluded.holder, fingerprint = excluded.fingerprint, outcome = excluded.outcome
  WHERE (r.owner = excluded.owner AND r.outcome IS NULL AND r.format = 1) OR NOT coalesce(r.lapses_at, r.expires_at, 'infinity') > at;
  GET DIAGNOSTICS written = ROW_COUNT;

  IF 'r' = ANY (kinds) THEN
    DELETE FROM "idempotency_keys" r
    WHERE r.key = ANY (ARRAY(
      SELECT op.key FROM unnest(kinds, keys, owners, fingerprints, bodies, lifetimes)
      WITH ORDINALITY AS op(kind, key, owner, fingerprint, body, lifetime, i)
      WHERE CASE WHEN op.kind = 'r' THEN pg_try_advisory_xact_lock(hashtextextended(op.key, '"idempotency_keys"'::regclass::oid::bigint)) END
    )) AND (r.owner = owners[array_position(keys, r.key)] AND r.outcome IS NULL AND r.format = 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
  END IF;
  IF written + deleted = cardinality(unanswered) THEN RETURN lines; END IF;

  -- Some were refused or locked out. What their rows hold now says which.
  RETURN lines || ARRAY(
    SELECT coalesce((
        SELECT op.i || CASE
          WHEN r.format <> 1 THEN '|u|||'
          WHEN r.outcome IS NOT NULL THEN concat('|p|', r.owner, '|', r.fingerprint, '|', r.outcome)
          ELSE concat('|c|', r.owner, '|', r.fingerprint, '|', round(extract(epoch FROM at - r.since) * 1000), '|', round(extract(epoch FROM r.lapses_at - at) * 1000))
        END
        FROM "idempotency_keys" r WHERE r.key = op.key AND coalesce(r.lapses_at, r.expires_at, 'infinity') > at
      ), op.i || '|-|||')
    FROM unnest(kinds, keys, owners, fingerprints, bodies, lifetimes)
      WITH ORDINALITY AS op(kind, key, owner, fingerprint, body, lifetime, i)
    WHERE op.i = ANY (unanswered)
  );
END $$;
CREATE OR REPLACE FUNCTION "idempotency_keys_mark"(keys text[], owners text[], fingerprints text[])
RETURNS text[] LANGUAGE plpgsql SET lock_timeout = '20ms' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  at timestamptz := clock_timestamp();
  written bigint;
BEGIN
  INSERT INTO "idempotency_keys" (since, key, owner, fingerprint, outcome)
  SELECT at, op.key, op.owner, op.fingerprint, '' FROM unnest(keys, owners, fingerprints) WITH ORDINALITY AS op(key, owner, fingerprint, i)
  WHERE (cardinality(keys) > 64 OR pg_try_advisory_xact_lock(hashtextextended(op.key, '"idempotency_keys"'::regclass::oid::bigint)))
  ON CONFLICT (key) DO NOTHING;
  GET DIAGNOSTICS written = ROW_COUNT;
  IF written = cardinality(keys) THEN RETURN NULL; END IF;

  UPDATE "idempotency_keys" r
  SET since = at, lapses_at = NULL, expires_at = NULL, format = 1, owner = owners[array_position(keys, r.key)],
    holder = NULL, fingerprint = fingerprints[array_position(keys, r.key)], outcome = ''
  WHERE r.key = ANY (keys) AND CASE WHEN NOT coalesce(r.lapses_at, r.expires_at, 'infinity') > at THEN (cardinality(keys) > 64 OR pg_try_advisory_xact_lock(hashtextextended(r.key, '"idempotency_keys"'::regclass::oid::bigint))) END;

  RETURN ARRAY(
    SELECT line FROM (
      SELECT coalesce((
          SELECT CASE WHEN r.owner = op.owner THEN '' ELSE op.i || CASE
          WHEN r.format <> 1 THEN '|u|||'
          WHEN r.outcome IS NOT NULL THEN concat('|p|', r.owner, '|', r.fingerprint, '|', r.outcome)
          ELSE concat('|c|', r.owner, '|', r.fingerprint, '|', round(extract(epoch FROM at - r.since) * 1000), '|', round(extract(epoch FROM r.lapses_at - at) * 1000))
        END END
          FROM "idempotency_keys" r WHERE r.key = op.key AND coalesce(r.lapses_at, r.expires_at, 'infinity') > at
        ), op.i || '|-|||') AS line
      FROM unnest(keys, owners, fingerprints) WITH ORDINALITY AS op(key, owner, fingerprint, i)
      OFFSET 0
    ) answers WHERE line <> ''
  );
END $$;
COMMENT ON TABLE "idempotency_keys" IS 'effect-idempotency schema 1';
