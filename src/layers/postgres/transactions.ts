import type { SqlClient } from "@effect/sql/SqlClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { type Connection, reserve } from "../../compat/postgres.js"
import { type Claim, Reply } from "../../core/Backend.js"
import type { Reserved, Session } from "../../core/Transactions.js"
import { arrayLiteral } from "../../sql/query.js"
import type { Table } from "../../sql/Table.js"
import { toReplies, withinReplyLimit } from "./apply.js"
import { isContention } from "./backend.js"
import { beginWith, lockedKeys } from "./lockedKeys.js"

const savepoint = "idempotency_handler"
// Each try after the second follows a search for locked keys, and fails only if more were locked since.
const maxTries = 4
const aborted: Effect.Effect<void, unknown> = Effect.fail("an SQL error in the handler aborted the transaction")

// `Inbox.batch` replays final errors (their outcome starts with "!") but no results, so results are cut short.
// A key whose error does not fit in the reply counts as in flight.
const withoutResults = (lines: string): string =>
  withinReplyLimit(
    `(SELECT CASE WHEN split_part(left(line, 200), '|', 5) LIKE '!%' THEN line ELSE left(line, 200) END FROM ${lines} AS line)`
  )

const ending = /^\s*(commit|end|abort|prepare\s+transaction|rollback(?!\s+(\w+\s+)?to\b))\b/i
// A script that wraps itself in a transaction.
const endsWithCommit = (text: string): boolean => /;\s*commit\s*;?$/i.test(text.trimEnd().slice(-32))

/** A handler that ended the transaction would commit the marker for work that may yet fail. */
const vetoEndings = (text: string): string | undefined =>
  ending.test(text) || endsWithCommit(text)
    ? "the handler sent COMMIT or ROLLBACK, which only the guard may do. Use sql.withTransaction for a savepoint"
    : undefined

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

  const opening = (claims: ReadonlyArray<Claim>, isUndoable: boolean): ReadonlyArray<string> => {
    const column = (field: "key" | "owner" | "fingerprint"): string => arrayLiteral(claims.map((claim) => claim[field]))
    const lines = `unnest(${mark}(${column("key")}, ${column("owner")}, ${column("fingerprint")}))`
    const statements = ["BEGIN"]
    if (claims.length > 0) statements.push(claims.length === 1 ? `SELECT ${lines} AS line` : withoutResults(lines))
    if (isUndoable) statements.push(`SAVEPOINT ${savepoint}`)
    return statements
  }

  const begin = (connection: Connection, claims: ReadonlyArray<Claim>, isUndoable: boolean, onProgress: () => void) => {
    const { giveBack, run } = connection
    const { end, isIn, provide } = connection.lend(vetoEndings)
    const rollback = Effect.suspend(() => {
      end()
      // A cancel aimed at the handler's last statement can hit the ROLLBACK instead.
      return Effect.zipRight(Effect.ignore(Effect.orElse(run("ROLLBACK"), () => run("ROLLBACK"))), giveBack)
    })

    const commit: Session["commit"] = (keys, { outcome, retention, undoWrites }) => {
      const spoiled = end()
      if (spoiled !== undefined) return Effect.zipRight(rollback, Effect.fail(spoiled))
      let steps = connection.commit
      if (keys.length > 0 && (outcome !== "" || retention < Infinity)) {
        steps = Effect.zipRight(run(complete, [keys, retention < Infinity ? retention : null, outcome]), steps)
      }
      if (undoWrites) steps = Effect.zipRight(run(`ROLLBACK TO SAVEPOINT ${savepoint}`), steps)
      return Effect.matchCauseEffect(steps, {
        onFailure: (cause) => Effect.zipRight(rollback, Effect.failCause(cause)),
        onSuccess: (didCommit) => (didCommit ? giveBack : Effect.zipRight(giveBack, aborted))
      })
    }

    /** Claims that were not `asked` are known to be locked. */
    const session = (asked: ReadonlyArray<Claim>, answers: ReadonlyArray<Reply>, isAborted: boolean): Session => {
      const answerTo = asked === claims ? undefined : new Map(asked.map((claim, index) => [claim, answers[index]]))
      const replies = answerTo ? claims.map((claim) => answerTo.get(claim) ?? Reply.locked) : answers
      return { _tag: "Session", isAborted, replies, provide, isIn, commit, rollback }
    }

    const attempt = (asked: ReadonlyArray<Claim>, tries: number): Effect.Effect<Session, SqlError> =>
      Effect.matchEffect(beginWith(connection, opening(asked, isUndoable)), {
        onSuccess: (rows) => Effect.succeed(session(asked, toReplies(asked, rows), false)),
        onFailure: (error) => (isContention(error) ? tryAgain(asked, tries) : Effect.fail(error))
      })

    const tryAgain: typeof attempt = (asked, tries) =>
      Effect.gen(function* () {
        if (tries === maxTries || (tries > 1 && claims.length === 1)) return session([], [], true)
        yield* run("ROLLBACK")
        // A second try gets a fresh snapshot, and tells a key in flight from a passing lock such as the table's growth.
        if (tries === 1) return yield* attempt(asked, 2)
        const keys = asked.map((claim) => claim.key)
        const locked = yield* lockedKeys(connection, table.name, keys, onProgress)
        const free = asked.filter((claim) => !locked.has(claim.key))
        return yield* attempt(free, tries + 1)
      })

    return Effect.tapError(attempt(claims, 1), () => rollback)
  }

  return Effect.map(reserve(sql), (each) => ({ begin: (...args) => begin(each, ...args), giveBack: each.giveBack }))
}
