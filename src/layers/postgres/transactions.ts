import { type SqlClient, TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Scope from "effect/Scope"
import type { Confirm, Operation, Reply } from "../../storage/Backend.js"
import type { Session, Transactions } from "../../storage/Transactions.js"
import { columnsOf, toReplies, withLiterals, withParameters } from "./apply.js"
import type { Table } from "./migrate.js"

interface Result {
  readonly command: string
  readonly rows: ReadonlyArray<{ readonly line: string }>
}

const savepoint = "idempotency_handler"

/** Several statements in one round trip. */
const run = (
  connection: Connection,
  statements: ReadonlyArray<string>,
  params: ReadonlyArray<unknown> = []
): Effect.Effect<ReadonlyArray<Result>, unknown> =>
  Effect.map(connection.executeRaw(statements.join("; "), params), (result) =>
    [result as Result | Array<Result>].flat()
  )

const repliesIn = (results: ReadonlyArray<Result>, operations: ReadonlyArray<Operation>): Array<Reply> =>
  toReplies(
    operations,
    results.flatMap((result) => result.rows.map((row) => row.line))
  )

/** The guard's own transactions, on the user's pool, where the handler's statements go too. */
export const makeBegin = (sql: SqlClient, table: Table): Transactions["begin"] => {
  const applying = (operations: ReadonlyArray<Operation>): Array<string> =>
    operations.length === 0 ? [] : [withLiterals(table, operations)]

  const commit = (
    connection: Connection,
    confirms: ReadonlyArray<Confirm>,
    undoWrites: boolean
  ): Effect.Effect<void, unknown> =>
    Effect.gen(function* () {
      if (undoWrites) yield* run(connection, [`ROLLBACK TO SAVEPOINT ${savepoint}`])
      // A result travels as a parameter, which keeps it out of the server's list of running statements.
      const hasResult = confirms.some((confirm) => confirm.outcome !== "")
      if (hasResult) yield* run(connection, [withParameters(table, false)], columnsOf(confirms))
      const results = yield* run(connection, [...(hasResult ? [] : applying(confirms)), "COMMIT"])
      // After an SQL error that the handler swallowed, Postgres answers COMMIT with ROLLBACK and no error.
      if (results.at(-1)?.command !== "COMMIT")
        yield* Effect.fail("an SQL error in the handler aborted the transaction")
    })

  return (claims, undoable) =>
    Effect.gen(function* () {
      const scope = yield* Scope.make()
      const close = Scope.close(scope, Exit.void)
      const connection = yield* Scope.extend(sql.reserve, scope)
      // A cancel aimed at the handler's last statement can hit the ROLLBACK instead.
      const rollback = run(connection, ["ROLLBACK"]).pipe(
        Effect.retry({ times: 1 }),
        Effect.asVoid,
        Effect.ensuring(close)
      )
      const orRollback = <A>(effect: Effect.Effect<A, unknown>): Effect.Effect<A, unknown> =>
        Effect.onError(effect, () => Effect.ignore(rollback))
      const results = yield* orRollback(
        run(connection, ["BEGIN", ...applying(claims), ...(undoable ? [`SAVEPOINT ${savepoint}`] : [])])
      )
      const session: Session = {
        _tag: "Session",
        replies: repliesIn(results, claims),
        provide: (context) => Context.add(context, TransactionConnection, [connection, 0]),
        commit: (confirms, undoWrites) => Effect.zipRight(orRollback(commit(connection, confirms, undoWrites)), close),
        rollback
      }
      return session
    })
}
