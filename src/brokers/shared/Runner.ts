import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as Runtime from "effect/Runtime"
import { setMaxListeners } from "node:events"
import { setTimeout as sleep } from "node:timers/promises"
import { textOf } from "./BrokerError.js"
import type { Handling, Turn, Verdict } from "./handling.js"
import { longestTimer, within } from "./promises.js"
import type { Delivery } from "./types.js"

const warningInterval = 10_000

/** Runs a broker's deliveries on an Effect runtime, a bounded number at a time and in the order that they came. */
export class Runner {
  readonly concurrency: number
  readonly #handling: Handling
  readonly #fork: <A>(effect: Effect.Effect<A, never, unknown>) => Fiber.RuntimeFiber<A>
  readonly #closing = new AbortController()
  readonly #running = new Set<Fiber.RuntimeFiber<Turn>>()
  readonly #queued: Array<() => void> = []
  readonly #warned = new Map<string, number>()
  #taken = 0
  #onIdle: (() => void) | undefined
  #outageSince: number | undefined

  constructor(handling: Handling, runtime: Runtime.Runtime<unknown>) {
    this.concurrency = handling.concurrency
    this.#handling = handling
    this.#fork = Runtime.runFork(runtime)
    setMaxListeners(0, this.#closing.signal)
  }

  /** Aborts when the Layer starts to close. */
  get closing(): AbortSignal {
    return this.#closing.signal
  }

  /** Takes one turn at a message that has failed `failures` times. Never rejects. */
  async handle(delivery: Delivery, failures: number, attempts?: number): Promise<Verdict> {
    if (this.#taken < this.concurrency) this.#taken++
    else await new Promise<void>((resolve) => this.#queued.push(resolve))
    try {
      if (this.closing.aborted) return { _tag: "Unstarted" }
      const verdict = await this.#run(this.#handling.turn(delivery, failures, attempts))
      if (verdict._tag === "Outage") return await this.#sitOut(verdict.reason)
      this.#outageSince = undefined
      return verdict
    } finally {
      const next = this.#queued.shift()
      if (next !== undefined) next()
      else if (--this.#taken === 0) this.#onIdle?.()
    }
  }

  /** Waits, but no longer than until the Layer starts to close. */
  async pause(millis: number): Promise<void> {
    await sleep(Math.min(millis, longestTimer), undefined, { signal: this.closing }).catch(() => {})
  }

  /** Logs trouble that may repeat many times a second, at most once in ten seconds. */
  warn(what: string, error: unknown): void {
    const now = performance.now()
    if (now - (this.#warned.get(what) ?? -Infinity) < warningInterval) return
    this.#warned.set(what, now)
    this.#fork(this.#handling.annotate(Effect.logWarning(`${what}: ${textOf(error)}`)))
  }

  /** Logs and counts a message that an adapter gives up on without running it. */
  giveUp(delivery: Delivery, reason: string): Promise<Verdict> {
    return this.#run(this.#handling.deadLetter(delivery.plain.id, reason))
  }

  /** Starts nothing more, lets running handlers finish for `grace`, then interrupts them. */
  async drain(grace: number): Promise<void> {
    this.#closing.abort()
    if (this.#taken === 0) return
    const idle = new Promise<void>((resolve) => (this.#onIdle = resolve))
    await within(grace, idle).catch(() => this.#running.forEach((fiber) => fiber.unsafeInterruptAsFork(fiber.id())))
    await idle
  }

  #run<A extends Turn>(turn: Effect.Effect<A, never, unknown>): Promise<A | Verdict> {
    return new Promise((resolve) => {
      const fiber = this.#fork(turn)
      this.#running.add(fiber)
      fiber.addObserver((exit) => {
        this.#running.delete(fiber)
        if (Exit.isSuccess(exit)) return resolve(exit.value)
        if (!this.closing.aborted) this.warn("A message could not be handled", Cause.squash(exit.cause))
        resolve({ _tag: "Later", delay: this.closing.aborted ? 0 : 1000, failed: false, reason: "interrupted" })
      })
    })
  }

  // The message keeps its place meanwhile. The next would fare no better, and the consumer would race through its backlog.
  async #sitOut(reason: string): Promise<Verdict> {
    this.warn("Storage is unavailable, so messages are held", reason)
    const now = performance.now()
    const delay = Math.ceil(Math.min(Math.max((now - (this.#outageSince ??= now)) / 2, 500), 5000))
    await this.pause(delay)
    return { _tag: "Later", delay, failed: false, reason }
  }
}
