import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { Failed } from "./Backend.js"
import { Alarm, type Background } from "./Background.js"
import { failed, layerClosed } from "./failure.js"

/** An answer that storage still owes. It is given up at its deadline; the work behind it is never interrupted. */
export class Pending<A> {
  answer: A | Failed | undefined = undefined
  /** Milliseconds from asking to the answer. */
  latency = 0
  onAnswer: ((answer: A | Failed) => void) | undefined = undefined
  /** Told what came after the deadline, so that it can be undone. */
  onLate: ((answer: A | Failed) => void) | undefined = undefined
  /** For a wait in stages: when it last got further, which restarts the deadline, and what it lacks now. */
  progress: (() => { readonly at: number; readonly awaited: string }) | undefined = undefined
  older: Pending<unknown> | undefined = undefined
  newer: Pending<unknown> | undefined = undefined
  askedAt: number

  constructor(askedAt: number) {
    this.askedAt = askedAt
  }

  /** Replaces the listener. */
  listen(onAnswer: (answer: A | Failed) => void): void {
    if (this.answer === undefined) this.onAnswer = onAnswer
    else onAnswer(this.answer)
  }

  await(): Effect.Effect<A | Failed> {
    return Effect.async((resume) => this.listen((answer) => resume(Exit.succeed(answer))))
  }
}

/** Gives everything that is asked of storage the Layer's `timeout`. Oldest first, so one alarm serves all. */
export class Deadlines {
  #oldest: Pending<unknown> | undefined
  #newest: Pending<unknown> | undefined
  readonly #alarm: Alarm
  readonly #background: Background
  readonly timeout: number
  /** Called after each round of timeouts. */
  onTimeout: () => void = () => {}

  constructor(background: Background, timeout: number) {
    this.#background = background
    this.timeout = timeout
    this.#alarm = new Alarm(background, (now) => {
      this.#expire(now)
      return (this.#oldest?.askedAt ?? Infinity) + timeout
    })
  }

  get idle(): boolean {
    return this.#oldest === undefined
  }

  watch<A>(pending: Pending<A>): void {
    const link = pending as Pending<unknown>
    link.older = this.#newest
    if (this.#newest === undefined) {
      this.#oldest = link
      this.#alarm.set(pending.askedAt + this.timeout, pending.askedAt)
    } else this.#newest.newer = link
    this.#newest = link
  }

  answer<A>(pending: Pending<A>, answer: A | Failed, now: number): void {
    if (pending.answer !== undefined) return pending.onLate?.(answer)
    this.#unwatch(pending as Pending<unknown>)
    pending.answer = answer
    pending.latency = now - pending.askedAt
    pending.onAnswer?.(answer)
  }

  /** Starts `effect` apart from its caller, under the deadline. */
  start<A extends object>(effect: Effect.Effect<A, unknown>): Pending<A> {
    const pending = new Pending<A>(this.#background.now())
    this.watch(pending)
    this.#background.fork(effect).addObserver((exit) => {
      const answer = Exit.isSuccess(exit) ? exit.value : failed(Cause.squash(exit.cause))
      this.answer(pending, answer, this.#background.now())
    })
    return pending
  }

  close(): void {
    while (this.#oldest !== undefined) this.answer(this.#oldest, failed(layerClosed), this.#background.now())
    this.#alarm.cancel()
  }

  #unwatch(pending: Pending<unknown>): void {
    const { newer, older } = pending
    if (older === undefined) this.#oldest = newer
    else older.newer = newer
    if (newer === undefined) this.#newest = older
    else newer.older = older
    pending.older = pending.newer = undefined
    if (this.#oldest === undefined) this.#alarm.rest()
  }

  #expire(now: number): void {
    for (let due = this.#oldest; due !== undefined && due.askedAt + this.timeout <= now; due = this.#oldest) {
      const progress = due.progress?.()
      // A connection that was got almost at once must not double the deadline.
      if (progress !== undefined && progress.at > due.askedAt + this.timeout / 10) {
        this.#unwatch(due)
        due.askedAt = now
        this.watch(due)
      } else this.answer(due, failed(`no ${progress?.awaited ?? "answer"} within ${this.timeout} ms`), now)
    }
    this.onTimeout()
  }
}
