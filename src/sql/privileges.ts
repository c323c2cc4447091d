import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { refusal } from "../compat/postgres.js"
import type { Query } from "./query.js"

/** What a role must be allowed to do with one object. A function's name has its argument types. */
export type Need = readonly [kind: "TABLE" | "SEQUENCE" | "FUNCTION", name: string, ...privileges: Array<string>]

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
