import { type SqlClient, TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Scope from "effect/Scope"
import { hangUpIfReadOnly } from "../../compat/hangUp.js"
import { type Claim, Reply } from "../../core/Backend.js"
import type { Reserved, Session } from "../../core/Transactions.js"
import { toReplies, withinReplyLimit } from "./apply.js"
import { beginWith } from "./beginWith.js"
import { isContention } from "./errors.js"
import { LentConnection } from "../../sql/LentConnection.js"
import { arrayLiteral } from "./literal.js"
import { lockedKeys } from "./lockedKeys.js"
import type { Table } from "../../sql/migrate.js"
import { withoutEndings } from "./withoutEndings.js"

interface Result {
  readonly command: string
  readonly rows: ReadonlyArray<{ readonly line: string }>
}

const savepoint = "idempotency_handler"
// Each try after the second follows a search for locked keys, and fails only if more were locked since.
const maxTries = 4

// A batch replays no results, so only its final errors are worth their bytes. One that is postponed counts as in flight.
const withoutResults = (lines: string): string =>
  withinReplyLimit(
    `(SELECT CASE WHEN split_part(left(line, 200), '|', 5) LIKE '!%' THEN line ELSE left(line, 200) END FROM ${lines} AS line)`
  )

const amongLocked = (
  claims: ReadonlyArray<Claim>,
  asked: ReadonlyArray<Claim>,
  replies: ReadonlyArray<Reply>
): Array<Reply> => {
  const answered = new Map(asked.map((claim, index) => [claim, replies[index]]))
  return claims.map((claim) => answered.get(claim) ?? Reply.locked)
}

/**
 * The guard's own transactions, on the user's pool, where the handler's statements go too. A marker is written as
 * processed at once, since nobody sees it before COMMIT; only a result or a retention needs a second statement.
 * `table` must have its schema, because a handler may change `search_path`.
 */
export const makeReserve = (sql: SqlClient, table: Table): Effect.Effect<Reserved, SqlError> => {
  const mark = table.sibling("mark")
  // An upsert, because under SERIALIZABLE an UPDATE's index scan would tie together transactions on different keys.
  const complete = `INSERT INTO ${table.name} (since, expires_at, key, owner, outcome)
    SELECT clock_timestamp(), clock_timestamp() + $2::float8 * interval '1 ms', unnest($1::text[]), '', $3
    ON CONFLICT (key) DO UPDATE SET since = excluded.since, expires_at = excluded.expires_at, outcome = excluded.outcome`

  const opening = (claims: ReadonlyArray<Claim>, undoable: boolean): string => {
    const column = (field: "key" | "owner" | "fingerprint"): string => arrayLiteral(claims.map((claim) => claim[field]))
    const lines = `unnest(${mark}(${column("key")}, ${column("owner")}, ${column("fingerprint")}))`
    const marking =
      claims.length === 0 ? "" : `; ${claims.length === 1 ? `SELECT ${lines} AS line` : withoutResults(lines)}`
    return `BEGIN${marking}${undoable ? `; SAVEPOINT ${savepoint}` : ""}`
  }

  const open = (
    connection: Connection,
    scope: Scope.CloseableScope,
    claims: ReadonlyArray<Claim>,
    undoable: boolean,
    onProgress: () => void
  ): Effect.Effect<Session, unknown> => {
    const lent: LentConnection = new LentConnection(withoutEndings(connection, (reason) => (lent.spoiled = reason)))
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

    const session = (replies: ReadonlyArray<Reply>, isAborted: boolean): Session => ({
      _tag: "Session",
      isAborted,
      replies,
      provide: (context) => Context.add(context, TransactionConnection, [lent, 0]),
      isIn: (context) => Context.getOrElse(context, TransactionConnection, () => undefined)?.[0] === lent,
      commit,
      rollback
    })

    /** Marks the keys in `asked`. The rest of the claims are known to be locked. */
    const attempt = (asked: ReadonlyArray<Claim>, tries: number): Effect.Effect<Session, SqlError> =>
      Effect.matchEffect(beginWith(connection, opening(asked, undoable)), {
        onSuccess: (results) => {
          const rows = asked.length === 0 ? [] : (results as ReadonlyArray<Result>)[1]!.rows
          const replies = toReplies(
            asked,
            rows.map((row) => row.line)
          )
          return Effect.succeed(session(asked === claims ? replies : amongLocked(claims, asked, replies), false))
        },
        onFailure: (error) => {
          if (!isContention(error)) return Effect.fail(error)
          // A second try gets a fresh snapshot, and tells a key in flight from a passing lock such as the table's growth.
          if (tries === 1) return Effect.zipRight(run("ROLLBACK"), attempt(asked, 2))
          if (tries === maxTries || claims.length === 1)
            return Effect.succeed(session(amongLocked(claims, [], []), true))
          const keys = asked.map((claim) => claim.key)
          return Effect.flatMap(
            Effect.zipRight(run("ROLLBACK"), lockedKeys(connection, table.name, keys, onProgress)),
            (locked) =>
              attempt(
                asked.filter((claim) => !locked.has(claim.key)),
                tries + 1
              )
          )
        }
      })

    return Effect.catchAll(attempt(claims, 1), (error) =>
      Effect.zipRight(Effect.zipRight(hangUpIfReadOnly(connection, error), rollback), Effect.fail(error))
    )
  }

  return Effect.flatMap(Scope.make(), (scope) =>
    Effect.map(Scope.extend(sql.reserve, scope), (connection): Reserved => ({
      begin: (claims, undoable, onProgress) => open(connection, scope, claims, undoable, onProgress),
      giveBack: Scope.close(scope, Exit.void)
    }))
  )
}
