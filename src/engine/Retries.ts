import type { Confirm, Release } from "../core/Backend.js"
import { backoff } from "../core/backoff.js"
import { failed, layerClosed } from "../core/failure.js"
import { Alarm, type Background } from "./Background.js"
import { type Answer, type Batcher, Priority } from "./Batcher.js"

interface Retry {
  readonly operation: Confirm | Release
  readonly giveUpAt: number
  readonly onDone: (reply: Answer) => void
  failures: number
  dueAt: number
}

const pauses = { min: 20, max: 1000 }

/** Sends confirms and releases again, with a growing pause, until storage answers. */
export class Retries {
  readonly #retries = new Set<Retry>()
  readonly #alarm: Alarm
  #closed = false

  constructor(
    private readonly background: Background,
    private readonly batcher: Batcher
  ) {
    this.#alarm = new Alarm(background, (now) => {
      let next = Infinity
      for (const retry of this.#retries) {
        // Sending a little early lets neighbours share a ring and a batch.
        if (retry.dueAt <= now + backoff(pauses, retry.failures) / 2) this.#send(retry)
        next = Math.min(next, retry.dueAt)
      }
      return next
    })
  }

  get size(): number {
    return this.#retries.size
  }

  /** Sends now. `onDone` gets storage's answer, or the last failure once `patience` has run out. */
  add(operation: Confirm | Release, patience: number, onDone: (reply: Answer) => void): void {
    const now = this.background.now()
    const retry = { operation, giveUpAt: now + patience, onDone, failures: 0, dueAt: now }
    this.#retries.add(retry)
    this.#send(retry)
  }

  /** Skips the pauses that are under way. */
  hurry(): void {
    for (const retry of this.#retries) if (retry.dueAt < Infinity) this.#send(retry)
  }

  close(): void {
    this.#closed = true
    for (const retry of this.#retries) retry.onDone(failed(layerClosed))
    this.#retries.clear()
    this.#alarm.cancel()
  }

  #send(retry: Retry): void {
    retry.dueAt = Infinity
    const { operation } = retry
    const priority = operation._tag === "Confirm" ? Priority.confirm : Priority.upkeep
    const reply = this.batcher.send(operation.key, operation, priority)
    if (reply._tag !== "Dispatch") return this.#onReply(retry, reply)
    reply.onLate = (answer) => {
      if (answer._tag === "Accepted" || answer._tag === "Taken") this.#onReply(retry, answer)
    }
    reply.listen((answer) => this.#onReply(retry, answer))
  }

  #onReply(retry: Retry, reply: Answer): void {
    if (!this.#retries.has(retry)) return
    const now = this.background.now()
    if (reply._tag === "Failed" && now < retry.giveUpAt && !this.#closed) {
      retry.dueAt = now + backoff(pauses, retry.failures++)
      this.#alarm.set(retry.dueAt, now)
    } else {
      this.#retries.delete(retry)
      retry.onDone(reply)
    }
  }
}
