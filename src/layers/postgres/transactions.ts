import { type SqlClient, TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Scope from "effect/Scope"
import { type Claim, Reply } from "../../storage/Backend.js"
import type { Session, Transactions } from "../../storage/Transactions.js"
import { toReplies } from "./apply.js"
import { isContention } from "./errors.js"
import { LentConnection } from "./LentConnection.js"
import type { Table } from "./migrate.js"

interface Result {
  readonly command: string
  readonly rows: ReadonlyArray<{ readonly line: string }>
}

const savepoint = "idempotency_handler"

// Only a statement without parameters can share a round trip with BEGIN. Two layers of quoting: the array's, then the
// string's. An E string reads the same whatever the server's settings.
export const arrayLiteral = (cells: ReadonlyArray<string | undefined>): string => {
  const items = cells.map((cell) => (cell === undefined ? "NULL" : `"${cell.replace(/["\\]/g, "\\$&")}"`))
  return `E'{${items.join(",").replace(/['\\]/g, "$&$&")}}'`
}

/** The table with its schema, which finds it whatever a handler does to `search_path`. */
export const qualifiedName = (sql: SqlClient, table: Table): Effect.Effect<string, SqlError> =>
  Effect.map(
    sql.unsafe(
      "SELECT relnamespace::regnamespace || '.' || quote_ident(relname) FROM pg_class WHERE oid = $1::regclass",
      [table.name]
    ).values,
    (rows) => String(rows[0]?.[0])
  )

/**
 * The guard's own transactions, on the user's pool, where the handler's statements go too. A marker is written as
 * processed at once, since nobody sees it before COMMIT; only a result or a retention needs a second statement.
 */
export const makeBegin = (sql: SqlClient, table: Table, qualified: string): Transactions["begin"] => {
  const mark = table.sibling("mark")
  // An upsert, because under SERIALIZABLE an UPDATE's index scan would tie together transactions on different keys.
  const complete = `INSERT INTO ${qualified} (since, expires_at, key, owner, outcome)
    SELECT clock_timestamp(), clock_timestamp() + $2::float8 * interval '1 ms', unnest($1::text[]), '', $3
    ON CONFLICT (key) DO UPDATE SET since = excluded.since, expires_at = excluded.expires_at, outcome = excluded.outcome`

  const opening = (claims: ReadonlyArray<Claim>, undoable: boolean): string => {
    const column = (field: "key" | "owner" | "fingerprint"): string => arrayLiteral(claims.map((claim) => claim[field]))
    const marking =
      claims.length === 0
        ? ""
        : `; SELECT unnest(${mark}(${column("key")}, ${column("owner")}, ${column("fingerprint")})) AS line`
    return `BEGIN${marking}${undoable ? `; SAVEPOINT ${savepoint}` : ""}`
  }

  const open = (
    connection: Connection,
    scope: Scope.CloseableScope,
    claims: ReadonlyArray<Claim>,
    undoable: boolean
  ): Effect.Effect<Session, unknown> => {
    const lent = new LentConnection(connection)
    const run = (text: string, params: ReadonlyArray<unknown> = []): Effect.Effect<unknown, SqlError> =>
      connection.executeRaw(text, params)
    const close = Scope.close(scope, Exit.void)
    const rollback = Effect.suspend(() => {
      lent.end()
      // A cancel aimed at the handler's last statement can hit the ROLLBACK instead.
      return Effect.flatMap(Effect.ignore(Effect.orElse(run("ROLLBACK"), () => run("ROLLBACK"))), () => close)
    })

    const commit: Session["commit"] = (keys, { outcome, retention, undoWrites }) => {
      lent.end()
      if (lent.spoiled !== undefined) return Effect.zipRight(rollback, Effect.fail(lent.spoiled))
      let steps = run("COMMIT")
      if (keys.length > 0 && (outcome !== "" || retention < Infinity)) {
        steps = Effect.zipRight(run(complete, [keys, retention < Infinity ? retention : null, outcome]), steps)
      }
      if (undoWrites) steps = Effect.zipRight(run(`ROLLBACK TO SAVEPOINT ${savepoint}`), steps)
      return Effect.matchCauseEffect(steps, {
        onFailure: (cause) => Effect.zipRight(rollback, Effect.failCause(cause)),
        // After an SQL error that the handler swallowed, Postgres answers COMMIT with ROLLBACK and no error.
        onSuccess: (result): Effect.Effect<void, unknown> =>
          (result as Result).command === "COMMIT"
            ? close
            : Effect.zipRight(close, Effect.fail("an SQL error in the handler aborted the transaction"))
      })
    }

    const session = (replies: ReadonlyArray<Reply>, aborted: boolean): Session => ({
      _tag: "Session",
      aborted,
      replies,
      provide: (context) => Context.add(context, TransactionConnection, [lent, 0]),
      isIn: (context) => Context.getOrElse(context, TransactionConnection, () => undefined)?.[0] === lent,
      commit,
      rollback
    })

    const text = opening(claims, undoable)
    // A second try gets a fresh snapshot, and tells a key in flight from a passing lock such as the table's growth.
    const opened = Effect.catchIf(run(text), isContention, () => Effect.zipRight(run("ROLLBACK"), run(text)))
    return Effect.matchEffect(opened, {
      onSuccess: (results) => {
        const lines = claims.length === 0 ? [] : (results as ReadonlyArray<Result>)[1]!.rows.map((row) => row.line)
        return Effect.succeed(session(toReplies(claims, lines), false))
      },
      onFailure: (error) =>
        isContention(error)
          ? Effect.succeed(
              session(
                claims.map(() => Reply.locked),
                true
              )
            )
          : Effect.zipRight(rollback, Effect.fail(error))
    })
  }

  return (claims, undoable, onConnected) =>
    Effect.flatMap(Scope.make(), (scope) =>
      Effect.flatMap(Scope.extend(sql.reserve, scope), (connection) => {
        onConnected()
        return open(connection, scope, claims, undoable)
      })
    )
}
