import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { Failed } from "../core/Backend.js"
import { failed, layerClosed } from "../core/failure.js"
import { Alarm, type Background } from "./Background.js"

/** An answer that storage still owes. It is given up at its deadline; the work behind it is never interrupted. */
export class Pending<A> {
  answer: A | Failed | undefined = undefined
  /** Milliseconds from asking to the answer. */
  latency = 0
  /** When its `timeout` began to count, on the clock of `Deadlines.awake`. */
  silentSince = 0
  onAnswer: ((answer: A | Failed) => void) | undefined = undefined
  /** Told what came after the deadline, so that it can be undone. */
  onLate: ((answer: A | Failed) => void) | undefined = undefined
  /** Set on a new claim that is not part of a running handler. A Layer that is closing need not send it. */
  isNewWork = false
  isWatched = false
  older: Pending<unknown> | undefined = undefined
  newer: Pending<unknown> | undefined = undefined

  constructor(readonly askedAt: number) {}

  get isInLine(): boolean {
    return !this.isWatched && this.answer === undefined
  }

  /** Replaces the listener. */
  listen(onAnswer: (answer: A | Failed) => void): void {
    if (this.answer === undefined) this.onAnswer = onAnswer
    else onAnswer(this.answer)
  }

  /** Waits for the answer. `onAnswer` is called when it comes, even if the wait has been interrupted. */
  await<B, E>(onAnswer: (answer: A | Failed) => Effect.Effect<B, E>): Effect.Effect<B, E> {
    return Effect.async((resume) => this.listen((answer) => resume(onAnswer(answer))))
  }
}

/** A queue of requests that have not been sent. */
export interface Waiting {
  readonly isEmpty: boolean
  /** Fails those that have met `timeout` of silence, and gives the `silentSince` of the next. */
  expire(awake: number, now: number): number
  /** Fails requests because the Layer is closing. */
  refuse(which: "newWork" | "all"): void
}

// Checks are frequent so that a stall of the event loop is noticed: it makes the next check late.
const checksPerTimeout = 20

/** Fails what storage has left unanswered for the Layer's `timeout`. One alarm serves all. */
export class Deadlines {
  readonly queues: Array<Waiting> = []
  /** Called after each check, which may have failed some requests. */
  onCheck: () => void = () => {}
  readonly #alarm: Alarm
  readonly #period: number
  /** The requests that have been sent, as a linked list. */
  #newest: Pending<unknown> | undefined
  #checkAt = Infinity
  #stalled = 0

  constructor(
    private readonly background: Background,
    readonly timeout: number
  ) {
    this.#period = Math.min(Math.ceil(timeout / checksPerTimeout), 250)
    this.#alarm = new Alarm(background, (now) => this.#check(now))
  }

  get idle(): boolean {
    return this.#newest === undefined && this.queues.every((queue) => queue.isEmpty)
  }

  /** The time, less the event loop's stalls. No answer can be read during one, so it is not the store's silence. */
  awake(now: number): number {
    return Math.min(now, this.#checkAt + this.#period) - this.#stalled
  }

  /** Makes sure of a check by the time that silence which began at `since` has lasted for `timeout`. */
  expect(since: number, now: number): void {
    const at = Math.min(now + this.#period, Math.max(now, since + this.#stalled + this.timeout))
    if (at < this.#checkAt) this.#alarm.set((this.#checkAt = at), now)
  }

  watch<A>(pending: Pending<A>, now: number, since: number = this.awake(now)): void {
    if (pending.isWatched) return
    const link = pending as Pending<unknown>
    link.isWatched = true
    link.silentSince = since
    link.older = this.#newest
    if (this.#newest !== undefined) this.#newest.newer = link
    this.#newest = link
    this.expect(since, now)
  }

  answer<A>(pending: Pending<A>, answer: A | Failed, now: number): void {
    if (pending.answer !== undefined) return pending.onLate?.(answer)
    if (pending.isWatched) this.unwatch(pending)
    pending.answer = answer
    pending.latency = now - pending.askedAt
    pending.onAnswer?.(answer)
  }

  /** Fails a request that is still in line, so that it is never sent. */
  withdraw<A>(pending: Pending<A>, cause: string = "the caller left"): void {
    if (pending.isInLine) this.answer(pending, failed(cause), this.background.now())
  }

  /** Runs `effect` apart from its caller, and makes its result the answer. */
  run<A>(effect: Effect.Effect<A, unknown>, pending: Pending<A> = new Pending(this.background.now())): Pending<A> {
    this.watch(pending, pending.askedAt)
    this.background.fork(effect).addObserver((exit) => {
      const answer = Exit.isSuccess(exit) ? exit.value : failed(Cause.squash(exit.cause))
      this.answer(pending, answer, this.background.now())
    })
    return pending
  }

  close(): void {
    for (const queue of this.queues) queue.refuse("all")
    while (this.#newest !== undefined) this.answer(this.#newest, failed(layerClosed), this.background.now())
    this.#alarm.cancel()
    this.#checkAt = Infinity
  }

  unwatch<A>(pending: Pending<A>): void {
    const { newer, older } = pending
    if (older !== undefined) older.newer = newer
    if (newer === undefined) this.#newest = older
    else newer.older = older
    pending.older = pending.newer = undefined
    pending.isWatched = false
  }

  #check(now: number): number {
    const awake = this.awake(now)
    this.#stalled = now - awake
    this.#checkAt = Infinity
    let next = Infinity
    for (const queue of this.queues) next = Math.min(next, queue.expire(awake, now))
    const overdue: Array<Pending<unknown>> = []
    for (let pending = this.#newest; pending !== undefined; pending = pending.older) {
      if (pending.silentSince + this.timeout <= awake) overdue.push(pending)
      else next = Math.min(next, pending.silentSince)
    }
    for (const pending of overdue.reverse()) this.answer(pending, failed(`no answer within ${this.timeout} ms`), now)
    this.onCheck()
    if (next < Infinity) this.expect(next, now)
    return this.#checkAt
  }
}
