import * as Effect from "effect/Effect"

/** One `sql.withTransaction` inside a transaction. */
export interface Savepoint {
  readonly parent: Savepoint | undefined
  /** `overtaken`: a statement from outside it has run since it opened, and its rollback would undo that too. */
  state: "unopened" | "opened" | "overtaken"
  isClosed: boolean
}

/** One statement's use of the connection. */
export interface Turn {
  /** The innermost savepoint that the statement is sent from. */
  readonly from: Savepoint | undefined
}

// A savepoint that sends nothing for this long may be waiting for the very statement that it holds up.
const patienceMillis = 1000

const isWithin = (inner: Savepoint | undefined, outer: Savepoint): boolean =>
  inner !== undefined && (inner === outer || isWithin(inner.parent, outer))

/**
 * Gives a connection to one statement at a time. A rollback undoes everything sent since its savepoint, whichever fiber
 * sent it, so statements from outside an open savepoint wait until it ends.
 */
export class SavepointLock {
  /** Each is within the one before it. */
  #open: Array<Savepoint> = []
  readonly #waiting = new Map<Turn, () => void>()
  #current: Turn | undefined
  #timer: NodeJS.Timeout | undefined

  /** Ends when the turn starts. Follow it with `end`, also if it is interrupted. */
  await(turn: Turn): Effect.Effect<void> {
    if (this.#current === undefined && this.#admits(turn)) {
      this.#current = turn
      this.#stopTimer()
      return Effect.void
    }
    return Effect.async((resume) => {
      this.#waiting.set(turn, () => resume(Effect.void))
      this.#advance()
    })
  }

  end(turn: Turn): void {
    if (this.#current === turn) this.#current = undefined
    else this.#waiting.delete(turn)
    this.#advance()
  }

  /** Call it during the turn of the savepoint's own `SAVEPOINT`. */
  open(savepoint: Savepoint): void {
    savepoint.state = "opened"
    this.#open.push(savepoint)
  }

  /** Stops one savepoint from holding up other statements, or all of them once the transaction is over. */
  close(savepoint: Savepoint | "all"): void {
    if (savepoint !== "all") savepoint.isClosed = true
    this.#open = this.#open.filter((each) => savepoint !== "all" && each !== savepoint)
    this.#advance()
  }

  #admits({ from }: Turn): boolean {
    const innermost = this.#open.at(-1)
    return innermost === undefined || isWithin(from, innermost)
  }

  #advance(): void {
    if (this.#waiting.size === 0) return this.#stopTimer()
    if (this.#current !== undefined) return
    for (const [turn, start] of this.#waiting) {
      if (!this.#admits(turn)) continue
      this.#waiting.delete(turn)
      this.#current = turn
      this.#stopTimer()
      return start()
    }
    // Real time, since a TestClock that nobody advances would leave a deadlock standing.
    this.#timer ??= setTimeout(() => this.#overtake(), patienceMillis)
  }

  #overtake(): void {
    while (![...this.#waiting.keys()].some((turn) => this.#admits(turn))) this.#open.pop()!.state = "overtaken"
    this.#advance()
  }

  #stopTimer(): void {
    clearTimeout(this.#timer)
    this.#timer = undefined
  }
}
