import type { Migrations } from "../sql/migrate.js"
import type { Need } from "../sql/privileges.js"
import type { Table } from "../sql/Table.js"
import { version1, version2 } from "./versions.js"

/** What a relay must be allowed to do, beyond what enqueueing needs. */
export const relayNeeds = ({ name, sibling }: Table): ReadonlyArray<Need> => [
  ["TABLE", name, "DELETE"],
  ["TABLE", sibling("claims"), "SELECT", "INSERT", "UPDATE", "DELETE"]
]

/** Every version of the outbox's tables. */
export const migrations = (table: Table): Migrations => ({
  table,
  telltale: "refusals",
  steps: [
    {
      sql: version1(table).trimStart(),
      isDone: `EXISTS (SELECT FROM pg_trigger WHERE tgrelid = to_regclass('${table.name}') AND tgname = 'order_at_commit')`
    },
    {
      sql: version2(table).trimStart(),
      // By the function's text, which shows it if version 1's SQL has been run over this.
      isDone: `EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure('${table.sibling("order")}()') AND prosrc LIKE '%NEW.lane%')`
    }
  ],
  needs: ({ name, sibling }) => [
    ["TABLE", name, "SELECT", "INSERT", "UPDATE"],
    ["TABLE", sibling("sources"), "SELECT", "INSERT"],
    // Postgres reads a list as any one of them, and reading a sequence needs only one.
    ["SEQUENCE", sibling("asleep"), "USAGE, SELECT", "UPDATE"],
    ["FUNCTION", `${sibling("add")}(text, integer)`, "EXECUTE"],
    ["FUNCTION", `${sibling("lane_of")}(text, name)`, "EXECUTE"]
  ]
})
