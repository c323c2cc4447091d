import { failed, layerClosed } from "../core/failure.js"
import type { Deadlines, Pending, Waiting } from "./Deadlines.js"

/**
 * Requests that wait their turn, for as long as the line moves. One fails only when storage has been silent for
 * `timeout` since it joined. A request that has an answer, because its caller left, is skipped.
 */
export class Line<A, P extends Pending<A>> implements Waiting {
  /** Called at each check, once the first in line has met half a `timeout` of silence. */
  onQuiet: (() => void) | undefined = undefined
  #items: Array<P | undefined> = []
  /** How many at the front have left. `shift` would be quadratic on a long line. */
  #gone = 0
  #heardAt = -Infinity

  constructor(
    private readonly deadlines: Deadlines,
    private readonly awaited: string = "answer"
  ) {
    deadlines.queues.push(this)
  }

  /** It may count requests whose callers have left. */
  get length(): number {
    return this.#items.length - this.#gone
  }

  get isEmpty(): boolean {
    return this.first() === undefined
  }

  join(pending: P, now: number): void {
    if (!pending.isWatched) pending.silentSince = this.deadlines.awake(now)
    if (this.#items.push(pending) === this.#gone + 1) this.deadlines.expect(pending.silentSince, now)
  }

  /** Storage has answered, so every request in line has its whole `timeout` again. */
  heard(now: number): void {
    this.#heardAt = this.deadlines.awake(now)
  }

  first(): P | undefined {
    while (this.#items[this.#gone]?.answer !== undefined) this.#drop()
    return this.#items[this.#gone]
  }

  /** Takes the first request out to be sent. From here on, other requests' answers do not extend its deadline. */
  take(now: number): P | undefined {
    const pending = this.first()
    if (pending === undefined) return undefined
    this.#drop()
    this.deadlines.watch(pending, now, Math.max(pending.silentSince, this.#heardAt))
    return pending
  }

  expire(awake: number, now: number): number {
    const { timeout } = this.deadlines
    for (let pending = this.first(); pending !== undefined; pending = this.first()) {
      const since = Math.max(pending.silentSince, this.#heardAt)
      if (since + timeout > awake) {
        if (since + timeout / 2 <= awake) this.onQuiet?.()
        return since
      }
      this.deadlines.answer(pending, failed(`no ${this.awaited} within ${timeout} ms`), now)
    }
    return Infinity
  }

  refuse(which: "newWork" | "all"): void {
    for (const pending of this.#items.slice(this.#gone) as Array<P>) {
      if (which === "all" || pending.isNewWork) this.deadlines.withdraw(pending, layerClosed)
    }
  }

  #drop(): void {
    this.#items[this.#gone++] = undefined
    if (this.#gone < 32 || this.#gone * 2 < this.#items.length) return
    this.#items = this.#items.slice(this.#gone)
    this.#gone = 0
  }
}
