import * as Effect from "effect/Effect"

/** One `sql.withTransaction` inside a transaction. */
export interface Savepoint {
  readonly parent: Savepoint | undefined
  /** `overtaken`: a statement from outside it has run since it opened, and its rollback would undo that too. */
  state: "unopened" | "opened" | "overtaken"
}

/** One statement's use of the connection. */
export interface Turn {
  readonly from: Savepoint | undefined
  onStart: (() => void) | undefined
}

// A savepoint that sends nothing for this long may be waiting for the very statement that it holds up.
const patienceMillis = 1000

const isWithin = (inner: Savepoint | undefined, outer: Savepoint): boolean =>
  inner !== undefined && (inner === outer || isWithin(inner.parent, outer))

/**
 * Gives a connection to one statement at a time. A rollback undoes everything sent since its savepoint, whichever fiber
 * sent it, so statements from outside an open savepoint wait until it ends.
 */
export class Turns {
  /** Each is within the one before it. */
  readonly #open: Array<Savepoint> = []
  readonly #waiting = new Set<Turn>()
  #current: Turn | undefined
  #timer: NodeJS.Timeout | undefined

  /** Ends when the turn starts. Follow it with `end`, also if it is interrupted. */
  await(turn: Turn): Effect.Effect<void> {
    if (this.#current === undefined && this.#admits(turn)) {
      this.#start(turn)
      return Effect.void
    }
    return Effect.async((resume) => {
      turn.onStart = () => resume(Effect.void)
      this.#waiting.add(turn)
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

  close(savepoint: Savepoint): void {
    const index = this.#open.indexOf(savepoint)
    if (index >= 0) this.#open.splice(index, 1)
    this.#advance()
  }

  /** The transaction is over, so no savepoint holds anything up. */
  closeAll(): void {
    this.#open.length = 0
    this.#advance()
  }

  #admits({ from }: Turn): boolean {
    const innermost = this.#open.at(-1)
    return innermost === undefined || isWithin(from, innermost)
  }

  #start(turn: Turn): void {
    this.#stopTimer()
    this.#current = turn
    turn.onStart?.()
  }

  #next(): Turn | undefined {
    for (const turn of this.#waiting) if (this.#admits(turn)) return turn
    return undefined
  }

  #advance(): void {
    if (this.#waiting.size === 0) return this.#stopTimer()
    if (this.#current !== undefined) return
    const next = this.#next()
    // Real time, since a TestClock that nobody advances would leave a deadlock standing.
    if (next === undefined) this.#timer ??= setTimeout(() => this.#overtake(), patienceMillis)
    else {
      this.#waiting.delete(next)
      this.#start(next)
    }
  }

  #overtake(): void {
    while (this.#next() === undefined) this.#open.pop()!.state = "overtaken"
    this.#advance()
  }

  #stopTimer(): void {
    clearTimeout(this.#timer)
    this.#timer = undefined
  }
}
