import * as Effect from "effect/Effect"
import * as FiberId from "effect/FiberId"
import type { StorageError } from "../core/Errors.js"
import type { Backend, StoredRecord } from "../core/Backend.js"
import { Alarm, type Background } from "./Background.js"
import { Batcher } from "./Batcher.js"
import { Deadlines } from "./Deadlines.js"
import type { Claimant, Found, Hold } from "./Leases.js"
import { Interruptions } from "../guard/grace.js"
import type { Limits } from "../core/limits.js"
import { Questions } from "./Questions.js"
import { Retries } from "./Retries.js"
import { SharedReads } from "./SharedReads.js"
import { Waiters } from "./Waiters.js"

const closePoll = 10
// A longer gap between polls is a stall of this process, and not the store's silence.
const longestPoll = 100
const stillClockCheck = 250

/** One Layer's runs in flight. A single loop renews their claims and stops those that run too long. */
export class Holds {
  readonly background: Background
  readonly deadlines: Deadlines
  readonly batcher: Batcher
  readonly retries: Retries
  readonly waiters: Waiters
  readonly questions: Questions
  readonly claims: SharedReads<Hold | Found, StorageError> = new SharedReads((found) =>
    found._tag === "Hold" ? found.found() : found
  )
  readonly inspections: SharedReads<StoredRecord | undefined, StorageError> = new SharedReads((record) => record)
  readonly interruptions: Interruptions = new Interruptions()
  readonly defaults: Limits
  readonly holder: string
  readonly downstreamPrefix: string
  #closingSince: number | undefined = undefined
  readonly #holds = new Map<string | Hold, Hold>()
  readonly #alarm: Alarm

  constructor(
    backend: Backend,
    background: Background,
    settings: {
      readonly defaults: Limits
      readonly timeout: number
      readonly holder: string
      readonly downstreamPrefix: string
    }
  ) {
    this.background = background
    this.defaults = settings.defaults
    this.holder = settings.holder
    this.downstreamPrefix = settings.downstreamPrefix
    this.deadlines = new Deadlines(background, settings.timeout)
    this.batcher = new Batcher(backend, background, this.deadlines)
    this.retries = new Retries(background, this.batcher)
    this.questions = new Questions(background, this.deadlines, this.batcher.concurrency)
    this.waiters = new Waiters(background)
    this.#alarm = new Alarm(background, (now) => this.#step(now))
  }

  /** While the Layer closes, only handlers that are finishing may go on to their next step. */
  refuses(claimant: Claimant): boolean {
    return this.#closingSince !== undefined && claimant.outer?.running !== true
  }

  get(key: string): Hold | undefined {
    return this.#holds.size === 0 ? undefined : this.#holds.get(key)
  }

  add(hold: Hold): void {
    this.#holds.set(hold.slot, hold)
    this.remind(Math.min(hold.renewAt, hold.stopAt), hold.since)
    if (this.#closingSince !== undefined) hold.stopAfterGrace("closed", this.#closingSince)
  }

  remove(hold: Hold): void {
    this.#holds.delete(hold.slot)
    // Removing it again must not evict the key's next holder.
    hold.slot = hold
    if (this.#holds.size === 0) this.#alarm.rest()
  }

  remind(at: number, now: number): void {
    this.#alarm.set(at, now)
  }

  /** Gives running handlers their `grace`, then waits for storage for as long as it goes on recording what is unsettled. */
  close(): Effect.Effect<void> {
    return Effect.suspend(() => {
      const now = (this.#closingSince = this.background.now())
      for (const queue of this.deadlines.queues) queue.refuse("newWork")
      this.waiters.close()
      this.retries.hurry()
      let lastStop = now
      for (const hold of this.#holds.values()) {
        if (!hold.running) continue
        const from = this.interruptions.beganAt(hold, FiberId.none, now)
        hold.stopAfterGrace("closed", from)
        lastStop = Math.max(lastStop, Math.min(hold.stopAt, hold.graceFrom + hold.claimant.limits.grace))
      }
      return Effect.flatMap(this.#drained(lastStop), () => this.#shutDown())
    })
  }

  #step(now: number): number {
    let next = Infinity
    for (const hold of this.#holds.values()) {
      if (hold.running && hold.stopAt <= now) hold.stop(hold.stopReason)
      if (hold.stopped === "maxRun" && hold.running) continue
      // Renewing a little early lets neighbours share a ring and a batch.
      if (hold.renewAt <= now + hold.claimant.limits.claimTtl / 20) hold.renew(now)
      next = Math.min(next, hold.renewAt, hold.running ? hold.stopAt : Infinity)
    }
    // Many holds ring less often, so that going through them stays a small share of the time.
    return Math.max(next, now + this.#holds.size / 1000)
  }

  #drained(lastStop: number): Effect.Effect<void> {
    const idle = (): boolean => this.#holds.size === 0 && this.retries.size === 0 && this.deadlines.idle
    if (idle()) return Effect.void
    let { settlements } = this.batcher
    let polledAt = this.background.now()
    let silence = 0
    return Effect.async((resume) => {
      const finish = (): void => {
        alarm.cancel()
        clearInterval(stillClock)
        resume(Effect.void)
      }
      const alarm = new Alarm(this.background, (now) => {
        const isMoving = this.batcher.settlements > settlements || now <= lastStop
        silence = isMoving ? 0 : silence + Math.min(now - polledAt, longestPoll)
        settlements = this.batcher.settlements
        polledAt = now
        if (!idle() && silence < this.deadlines.timeout) return now + closePoll
        finish()
        return Infinity
      })
      // A TestClock that nobody advances any more would never reach the limit.
      let seen = this.background.now()
      const stillClock = setInterval(() => {
        const now = this.background.now()
        if (now === seen) finish()
        seen = now
      }, stillClockCheck)
      alarm.set(seen, seen)
    })
  }

  #shutDown(): Effect.Effect<void> {
    const unconfirmed = [...this.#holds.values()].filter((hold) => !hold.running).map((hold) => hold.claimant.key)
    for (const hold of this.#holds.values()) hold.stop("closed")
    this.batcher.close()
    this.retries.close()
    this.deadlines.close()
    this.#alarm.cancel()
    if (unconfirmed.length === 0) return Effect.void
    return Effect.logError("The Layer closed before storage recorded these runs; a redelivery can repeat them").pipe(
      Effect.annotateLogs({ count: unconfirmed.length, keys: unconfirmed.slice(0, 100) })
    )
  }
}
