import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import { identity } from "effect/Function"
import * as Stream from "effect/Stream"
import { andThen } from "../andThen.js"
import { type Savepoint, SavepointLock, type Turn } from "./SavepointLock.js"
import { unbatched } from "./unbatched.js"

type Statement<A = unknown> = Effect.Effect<A, SqlError>

/** Gives the reason why a statement may not be sent, if there is one. The whole transaction then fails. */
export type Veto = (text: string) => string | undefined

/**
 * A transaction's view of its connection. A fiber that outlives the transaction must not write into the next one, and a
 * savepoint's rollback must not undo another fiber's writes.
 */
export interface LentConnection extends Connection {
  /** Gives `false`, and sends nothing, to a fiber that has outlived the transaction or its savepoint. */
  readonly executeIfOpen: (text: string, params: ReadonlyArray<unknown>) => Statement<boolean>
  /** Ends a transaction that the guard began: later statements are refused. Gives the reason why it must not commit. */
  readonly end: () => string | undefined
  /** Takes note that the application's transaction had ended before it was lent. */
  readonly markFinished: () => void
  /** Ends a transaction that the application began. It rolls back, and fails, rather than commit a spoiled one. */
  readonly finish: (command: "COMMIT" | "ROLLBACK") => Statement
}

/** The innermost savepoint that the fiber runs in. */
export const currentSavepoint: FiberRef.FiberRef<Savepoint | undefined> = FiberRef.unsafeMake<Savepoint | undefined>(
  undefined,
  { join: identity }
)

/** Reads `pg`'s result of a COMMIT. */
export const didCommit = (result: unknown): boolean => (result as { readonly command: string }).command === "COMMIT"

/** An error of this package's own, where the caller expects one of SQL. */
export const refusal = (message: string): SqlError => new SqlError({ message, cause: undefined })

const failure = (reason: string): SqlError => refusal(`The transaction has failed: ${reason}`)

const crossedRollback =
  "a nested sql.withTransaction rolled back over a statement from outside its savepoint. Keep slow work, and waits for other fibers, out of a savepoint that has concurrent SQL beside it"

/** Lends a connection that is in a transaction, or about to begin one. */
export const lend = (connection: Connection, veto?: Veto): LentConnection => {
  const lock = new SavepointLock()
  let state: "open" | "ended" | "finished" = "open"
  /** Why the transaction must not commit. */
  let spoiled: string | undefined
  let savepointFailedToOpen = false

  const isClosed = (savepoint: Savepoint | undefined): boolean =>
    savepoint !== undefined && (savepoint.isClosed || isClosed(savepoint.parent))

  const endTurn = (turn: Turn): Effect.Effect<void> => Effect.sync(() => lock.end(turn))

  const inTurn = <A>(use: (from: Savepoint | undefined) => Statement<A>): Statement<A> =>
    Effect.withFiberRuntime((fiber) => {
      const turn: Turn = { from: fiber.getFiberRef(currentSavepoint) }
      const statement = Effect.suspend(() => andThen(lock.await(turn), () => use(turn.from)))
      return Effect.ensuring(statement, endTurn(turn))
    })

  const unlessRefused = <A>(text: string, statement: Statement<A>): Statement<A> => {
    if (state === "ended") return refusal("The guard's transaction has ended")
    spoiled ??= veto?.(text)
    return spoiled === undefined ? statement : failure(spoiled)
  }

  const send = <A>(text: string, statement: Statement<A>): Statement<A> => inTurn(() => unlessRefused(text, statement))

  // `withTransaction` sends nothing when a savepoint succeeds. But it pipes its body and its rollback onto the SAVEPOINT
  // statement, so that pipe is the savepoint's whole life.
  const openSavepoint = <A>(text: string, statement: Statement<A>): Statement<A> => {
    const pipe = (...steps: ReadonlyArray<(effect: Statement) => Statement>): Statement =>
      Effect.flatMap(currentSavepoint, (parent) => {
        const savepoint: Savepoint = { parent, state: "unopened", isClosed: false }
        const opening = Effect.map(statement, () => lock.open(savepoint))
        const whole = steps.reduce<Statement>((effect, step) => step(effect), send(text, opening))
        const close = Effect.sync(() => lock.close(savepoint))
        return Effect.ensuring(Effect.locally(unbatched(whole), currentSavepoint, savepoint), close)
      })
    return Object.assign(send(text, statement), { pipe })
  }

  const rollBackSavepoint = <A>(text: string, statement: Statement<ReadonlyArray<A>>): Statement<ReadonlyArray<A>> =>
    inTurn((from) => {
      // Savepoints are named by depth, so for one that never opened Postgres would go back to an earlier namesake.
      if (from?.state === "unopened") savepointFailedToOpen = true
      else if (from?.state !== "opened") spoiled = crossedRollback
      else if (spoiled === undefined) return unlessRefused(text, statement)
      return Effect.succeed([])
    })

  return {
    execute: (...args) => send(args[0], connection.execute(...args)),
    executeRaw: (...args) => send(args[0], connection.executeRaw(...args)),
    executeValues: (...args) => send(args[0], connection.executeValues(...args)),
    executeUnprepared: (text, ...rest) => {
      const statement = connection.executeUnprepared(text, ...rest)
      if (text.startsWith("SAVEPOINT effect_sql_")) return openSavepoint(text, statement)
      if (text.startsWith("ROLLBACK TO SAVEPOINT effect_sql_")) return rollBackSavepoint(text, statement)
      return send(text, statement)
    },
    executeStream: (...args) =>
      Effect.gen(function* () {
        const turn: Turn = { from: yield* currentSavepoint }
        yield* Effect.addFinalizer(() => endTurn(turn))
        yield* lock.await(turn)
        yield* unlessRefused(args[0], Effect.void)
        // With its first rows it has its place in the transaction, and its consumer may have SQL of its own to send.
        return Stream.mapChunksEffect(connection.executeStream(...args), (chunk) => Effect.as(endTurn(turn), chunk))
      }).pipe(Stream.unwrapScoped),
    executeIfOpen: (text, params) => {
      const write = Effect.as(connection.executeValues(text, params), true)
      const ifOpen = inTurn((from) =>
        state !== "open" || isClosed(from) ? Effect.succeed(false) : unlessRefused(text, write)
      )
      // No other fiber may end the transaction between the check and the sending.
      return Effect.withMaxOpsBeforeYield(ifOpen, Infinity)
    },
    end: () => {
      state = "ended"
      lock.close("all")
      return spoiled
    },
    markFinished: () => void (state = "finished"),
    finish: (command) =>
      Effect.suspend(() => {
        lock.close("all")
        return inTurn(() => {
          const reason = spoiled
          spoiled = undefined
          state = "finished"
          const sent = connection.executeRaw(reason === undefined ? command : "ROLLBACK", [])
          if (command === "ROLLBACK" || (reason === undefined && !savepointFailedToOpen)) return sent
          const error = failure(reason ?? "an SQL error aborted it before a nested sql.withTransaction")
          return Effect.filterOrFail(sent, didCommit, () => error)
        })
      })
  }
}
