import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import { identity } from "effect/Function"
import * as Stream from "effect/Stream"
import { andThen } from "../compat/andThen.js"
import { type Savepoint, type Turn, Turns } from "./SavepointLock.js"
import { unbatched } from "../compat/unbatched.js"

type Statement<A> = Effect.Effect<A, SqlError>
type Step = (effect: Statement<unknown>) => Statement<unknown>

const currentSavepoint = FiberRef.unsafeMake<Savepoint | undefined>(undefined, { join: identity })

const crossedRollback =
  "a nested sql.withTransaction rolled back over a statement from outside its savepoint. Keep slow work, and waits for other fibers, out of a savepoint that has concurrent SQL beside it"

const failure = (reason: string): SqlError =>
  new SqlError({ message: `The transaction has failed: ${reason}`, cause: undefined })

/**
 * A transaction's view of its connection. A fiber that outlives the transaction must not write into the next one, and a
 * savepoint's rollback must not undo another fiber's writes.
 */
export class LentConnection implements Connection {
  /** Why the transaction must not commit. */
  spoiled: string | undefined = undefined
  /** After `end`, which refuses every statement. */
  #ended = false
  /** After `finish`, which refuses only `executeIfOpen`. */
  #finished = false
  #savepointFailedToOpen = false
  readonly #closedSavepoints = new WeakSet<Savepoint>()
  readonly #connection: Connection
  readonly #turns = new Turns()

  constructor(connection: Connection) {
    this.#connection = connection
  }

  end(): void {
    this.#ended = true
    this.#turns.closeAll()
  }

  /** Ends a transaction that the application began. It rolls back, and fails, rather than commit a spoiled one. */
  finish(command: "COMMIT" | "ROLLBACK"): Statement<unknown> {
    return Effect.suspend(() => {
      this.#turns.closeAll()
      return this.#inTurn(() => {
        const { spoiled } = this
        this.spoiled = undefined
        this.#finished = true
        const sent = this.#connection.executeRaw(spoiled === undefined ? command : "ROLLBACK", [])
        if (command === "ROLLBACK" || (spoiled === undefined && !this.#savepointFailedToOpen)) return sent
        return Effect.filterOrFail(
          sent,
          (result) => (result as { readonly command: string }).command === "COMMIT",
          () => failure(spoiled ?? "an SQL error aborted it before a nested sql.withTransaction")
        )
      })
    })
  }

  /** Gives `false`, and sends nothing, to a fiber that has outlived the transaction or its savepoint. */
  executeIfOpen(text: string, params: ReadonlyArray<unknown>): Statement<boolean> {
    const statement = this.#inTurn(({ from }) =>
      this.#ended || this.#finished || this.#isClosed(from)
        ? Effect.succeed(false)
        : Effect.as(
            this.#unlessRefused(() => this.#connection.executeValues(text, params)),
            true
          )
    )
    // No other fiber may end the transaction between the check and the sending.
    return Effect.withMaxOpsBeforeYield(statement, Infinity)
  }

  execute(...args: Parameters<Connection["execute"]>): ReturnType<Connection["execute"]> {
    return this.#send(() => this.#connection.execute(...args))
  }

  executeRaw(...args: Parameters<Connection["executeRaw"]>): ReturnType<Connection["executeRaw"]> {
    return this.#send(() => this.#connection.executeRaw(...args))
  }

  executeValues(...args: Parameters<Connection["executeValues"]>): ReturnType<Connection["executeValues"]> {
    return this.#send(() => this.#connection.executeValues(...args))
  }

  executeUnprepared(...args: Parameters<Connection["executeUnprepared"]>): ReturnType<Connection["executeUnprepared"]> {
    const statement = (): ReturnType<Connection["executeUnprepared"]> => this.#connection.executeUnprepared(...args)
    if (args[0].startsWith("SAVEPOINT effect_sql_")) return this.#savepoint(statement)
    if (args[0].startsWith("ROLLBACK TO SAVEPOINT effect_sql_")) return this.#rollbackTo(statement)
    return this.#send(statement)
  }

  executeStream(...args: Parameters<Connection["executeStream"]>): ReturnType<Connection["executeStream"]> {
    return Stream.unwrapScoped(
      Effect.gen(this, function* () {
        const turn: Turn = { from: yield* FiberRef.get(currentSavepoint), onStart: undefined }
        yield* Effect.addFinalizer(() => this.#end(turn))
        yield* this.#turns.await(turn)
        const rows = yield* this.#unlessRefused(() => Effect.succeed(this.#connection.executeStream(...args)))
        // With its first rows it has its place in the transaction, and its consumer may have SQL of its own to send.
        return Stream.mapChunksEffect(rows, (chunk) => Effect.as(this.#end(turn), chunk))
      })
    )
  }

  /**
   * `withTransaction` sends nothing when a savepoint succeeds. But it pipes its body and its rollback onto this
   * statement, so that pipe is the savepoint's whole life.
   */
  #savepoint<A>(statement: () => Statement<A>): Statement<A> {
    const pipe = (...steps: ReadonlyArray<Step>): Statement<unknown> =>
      Effect.flatMap(FiberRef.get(currentSavepoint), (parent) => {
        const savepoint: Savepoint = { parent, state: "unopened" }
        const opening = this.#send(() => Effect.tap(statement(), () => this.#turns.open(savepoint)))
        const whole = steps.reduce<Statement<unknown>>((effect, step) => step(effect), opening)
        return Effect.ensuring(
          Effect.locally(unbatched(whole), currentSavepoint, savepoint),
          Effect.sync(() => {
            this.#closedSavepoints.add(savepoint)
            this.#turns.close(savepoint)
          })
        )
      })
    return Object.assign(this.#send(statement), { pipe })
  }

  #rollbackTo<A>(statement: () => Statement<ReadonlyArray<A>>): Statement<ReadonlyArray<A>> {
    return this.#inTurn(({ from }) => {
      // Savepoints are named by depth, so for one that never opened Postgres would go back to an earlier namesake.
      if (from?.state === "unopened") {
        this.#savepointFailedToOpen = true
        return Effect.succeed([])
      }
      if (from?.state !== "opened") this.spoiled = crossedRollback
      return this.spoiled === undefined ? this.#unlessRefused(statement) : Effect.succeed([])
    })
  }

  #isClosed(savepoint: Savepoint | undefined): boolean {
    return savepoint !== undefined && (this.#closedSavepoints.has(savepoint) || this.#isClosed(savepoint.parent))
  }

  #send<A>(statement: () => Statement<A>): Statement<A> {
    return this.#inTurn(() => this.#unlessRefused(statement))
  }

  #inTurn<A>(use: (turn: Turn) => Statement<A>): Statement<A> {
    return Effect.withFiberRuntime((fiber) => {
      const turn: Turn = { from: fiber.getFiberRef(currentSavepoint), onStart: undefined }
      const statement = Effect.suspend(() => andThen(this.#turns.await(turn), () => use(turn)))
      return Effect.ensuring(statement, this.#end(turn))
    })
  }

  #end(turn: Turn): Effect.Effect<void> {
    return Effect.sync(() => this.#turns.end(turn))
  }

  #unlessRefused<A>(statement: () => Statement<A>): Statement<A> {
    if (this.#ended)
      return Effect.fail(new SqlError({ message: "The guard's transaction has ended", cause: undefined }))
    return this.spoiled === undefined ? statement() : Effect.fail(failure(this.spoiled))
  }
}
