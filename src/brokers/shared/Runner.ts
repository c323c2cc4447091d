import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as FiberId from "effect/FiberId"
import { globalValue } from "effect/GlobalValue"
import * as Runtime from "effect/Runtime"
import { setMaxListeners } from "node:events"
import { setTimeout as sleep } from "node:timers/promises"
import { textOf } from "./BrokerError.js"
import type { Handling, Turn, Verdict } from "./handling.js"
import type { Losses, Suspect } from "./Losses.js"
import { bestEffort, longestTimer, within } from "./promises.js"
import type { Delivery } from "./types.js"

const warningInterval = 10_000
const suspectPoll = 500

// One for all consumers, even those of another installed copy, since a death takes the whole process.
const suspects = globalValue("effect-idempotency/suspects", () => ({ isOneRunning: false }))

/** Runs a broker's deliveries on an Effect runtime, a bounded number at a time and in the order that they came. */
export class Runner {
  readonly concurrency: number
  /** Whether only the broker can count the workers that a message kills. */
  readonly needsBrokersCount: boolean
  readonly #handling: Handling
  readonly #losses: Losses
  readonly #fork: <A>(effect: Effect.Effect<A, never, unknown>) => Fiber.RuntimeFiber<A>
  readonly #closing = new AbortController()
  readonly #running = new Set<Fiber.RuntimeFiber<unknown>>()
  readonly #queued: Array<() => void> = []
  readonly #shields = new Set<Promise<unknown>>()
  readonly #warned = new Map<string, number>()
  #taken = 0
  #onIdle: (() => void) | undefined
  #outageSince: number | undefined

  constructor(handling: Handling, losses: Losses, runtime: Runtime.Runtime<unknown>) {
    this.concurrency = handling.concurrency
    this.needsBrokersCount = losses.isVolatile
    this.#handling = handling
    this.#losses = losses
    this.#fork = Runtime.runFork(runtime)
    setMaxListeners(0, this.#closing.signal)
  }

  /** Aborts when the Layer starts to close. */
  get closing(): AbortSignal {
    return this.#closing.signal
  }

  /** Takes one turn at a message that has failed `failures` times. Never rejects. */
  async handle(delivery: Delivery, failures: number, attempts?: number): Promise<Verdict> {
    const verdict = await this.#takeTurn(delivery, failures, attempts, false)
    if (verdict._tag !== "Suspect") return verdict
    if (suspects.isOneRunning)
      return { _tag: "Later", delay: suspectPoll, failed: false, reason: "It waits to run alone" }
    suspects.isOneRunning = true
    try {
      return (await this.#takeTurn(delivery, failures, attempts, true)) as Verdict
    } finally {
      suspects.isOneRunning = false
    }
  }

  /** Starts no redelivered message, which may kill the worker, until `work` has had its chance. */
  shield(work: Promise<unknown>): void {
    const shield: Promise<unknown> = bestEffort(work).then(() => this.#shields.delete(shield))
    this.#shields.add(shield)
  }

  /** To be called once the broker has a message's dead letter. Any sooner, a death would start its count again. */
  async buried({ again }: Delivery): Promise<void> {
    if (again !== undefined) await this.#run(this.#losses.clear(again))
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

  /** Starts nothing more, lets running handlers finish for `grace`, then interrupts them. */
  async drain(grace: number): Promise<void> {
    this.#closing.abort()
    if (this.#taken === 0) return
    const idle = new Promise<void>((resolve) => (this.#onIdle = resolve))
    await within(grace, idle).catch(() => this.#running.forEach((fiber) => fiber.unsafeInterruptAsFork(FiberId.none)))
    await idle
  }

  async #takeTurn(
    delivery: Delivery,
    failures: number,
    attempts: number | undefined,
    isAlone: boolean
  ): Promise<Verdict | Suspect> {
    const { again } = delivery
    if (again !== undefined) while (this.#shields.size > 0) await Promise.all(this.#shields)
    const places = isAlone ? this.concurrency : 1
    const queued = isAlone
      ? Promise.all(Array.from({ length: places }, async () => this.#takePlace()))
      : this.#takePlace()
    if (queued !== undefined) await queued
    try {
      if (this.closing.aborted) return { _tag: "Unstarted" }
      const turn = (doom?: string): Effect.Effect<Turn, never, unknown> =>
        this.#handling.turn(delivery, failures, attempts, doom)
      const verdict = await this.#run(again === undefined ? turn() : this.#losses.watch(delivery, again, isAlone, turn))
      if (verdict._tag === "Outage") return await this.#sitOut(verdict.reason)
      this.#outageSince = undefined
      return verdict
    } finally {
      for (let place = 0; place < places; place++) this.#freePlace()
    }
  }

  #takePlace(): Promise<void> | undefined {
    if (this.#taken >= this.concurrency) return new Promise((resolve) => this.#queued.push(resolve))
    this.#taken++
    return undefined
  }

  #freePlace(): void {
    const next = this.#queued.shift()
    if (next !== undefined) next()
    else if (--this.#taken === 0) this.#onIdle?.()
  }

  #run<A>(turn: Effect.Effect<A, never, unknown>): Promise<A | Verdict> {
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
