import * as Effect from "effect/Effect"
import { pollPause } from "../core/backoff.js"
import { Alarm, type Background } from "./Background.js"

interface Waiter {
  readonly until: number
  readonly wake: () => void
}

interface Room {
  readonly waiters: Set<Waiter>
  readonly alarm: Alarm
  readonly openedAt: number
  pollAt: number
}

/**
 * Duplicates that wait for a run in flight. A run in this process wakes them when it settles. For a run elsewhere they
 * take turns to ask, so a thousand duplicates of one key cost storage no more than one.
 */
export class Waiters {
  readonly #rooms = new Map<string, Room>()

  constructor(private readonly background: Background) {}

  /** Ends when it is this caller's turn to ask again, and at the latest once it has `waited` for `wait`. */
  pause(key: string, waited: number, wait: number): Effect.Effect<void> {
    return Effect.async((resume) => {
      const now = this.background.now()
      const until = now - waited + wait
      const room = this.#rooms.get(key) ?? this.#open(key, now - waited, now)
      const waiter: Waiter = {
        until,
        wake: () => {
          this.#leave(key, room, waiter)
          resume(Effect.void)
        }
      }
      room.waiters.add(waiter)
      room.alarm.set(Math.min(room.pollAt, until), now)
      return Effect.sync(() => this.#leave(key, room, waiter))
    })
  }

  /** The key is free: one waiter is enough to take it. */
  wakeOne(key: string): void {
    if (this.#rooms.size > 0) this.#rooms.get(key)?.waiters.values().next().value?.wake()
  }

  /** The key is processed. */
  wakeAll(key: string): void {
    if (this.#rooms.size > 0) this.#rooms.get(key)?.waiters.forEach((waiter) => waiter.wake())
  }

  close(): void {
    for (const key of this.#rooms.keys()) this.wakeAll(key)
  }

  #open(key: string, openedAt: number, now: number): Room {
    const alarm = new Alarm(this.background, (now) => this.#ring(key, room, now))
    const room: Room = { waiters: new Set(), alarm, openedAt, pollAt: nextPoll(openedAt, now) }
    this.#rooms.set(key, room)
    return room
  }

  #ring(key: string, room: Room, now: number): number {
    if (room.pollAt <= now) {
      room.pollAt = nextPoll(room.openedAt, now)
      this.wakeOne(key)
    }
    let next = room.pollAt
    for (const waiter of room.waiters) {
      if (waiter.until <= now) waiter.wake()
      else next = Math.min(next, waiter.until)
    }
    // A crowded room rings less often, so that going through it stays a small share of the time.
    return room.waiters.size === 0 ? Infinity : Math.max(next, now + room.waiters.size / 100)
  }

  #leave(key: string, room: Room, waiter: Waiter): void {
    if (!room.waiters.delete(waiter) || room.waiters.size > 0) return
    room.alarm.cancel()
    this.#rooms.delete(key)
  }
}

const nextPoll = (openedAt: number, now: number): number => now + pollPause({ min: 5, max: 250 }, now - openedAt)
