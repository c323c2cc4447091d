import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as FiberId from "effect/FiberId"
import * as Scheduler from "effect/Scheduler"

interface Timer {
  readonly at: number
  readonly wake: () => void
}

const epoch = Date.UTC(2030, 0, 1)
// Ends a program that keeps waking, or yielding, and never finishes.
const maxTasks = 300_000

// A tick comes after every promise that is ready, and before any real timer: real time cannot change a run.
const nextTick = (): Promise<void> => new Promise((resolve) => process.nextTick(resolve))

/** A Clock that jumps to the next timer as soon as every fiber waits. Unlike TestClock, it never waits in real time. */
export class VirtualTime implements Clock.Clock {
  readonly [Clock.ClockTypeId]: Clock.ClockTypeId = Clock.ClockTypeId
  readonly currentTimeMillis: Effect.Effect<number> = Effect.sync(() => this.#now)
  readonly currentTimeNanos: Effect.Effect<bigint> = Effect.sync(() => this.unsafeCurrentTimeNanos())
  /** The soonest is last. */
  readonly #timers: Array<Timer> = []
  #tasks: Array<Scheduler.Task> = []
  #tasksLeft = 0
  #now = epoch

  /** How many sleeps are under way. */
  get timers(): number {
    return this.#timers.length
  }

  unsafeCurrentTimeMillis(): number {
    return this.#now
  }

  unsafeCurrentTimeNanos(): bigint {
    return BigInt(this.#now) * 1_000_000n
  }

  sleep(duration: Duration.Duration): Effect.Effect<void> {
    return Effect.async((resume) => {
      const timer = { at: this.#now + Math.ceil(Duration.toMillis(duration)), wake: () => resume(Effect.void) }
      if (timer.at === Infinity) return
      this.#timers.splice(this.#timers.findLastIndex(({ at }) => at > timer.at) + 1, 0, timer)
      return Effect.sync(() => {
        const index = this.#timers.indexOf(timer)
        if (index >= 0) this.#timers.splice(index, 1)
      })
    })
  }

  /** Runs a program to its end. Gives `undefined` if it has none: it waits for nothing on this clock, or goes on for ever. */
  async run<A, E>(program: Effect.Effect<A, E>): Promise<Exit.Exit<A, E> | undefined> {
    const scheduler = Scheduler.make((task) => void this.#tasks.push(task))
    const fiber = Effect.runFork(Effect.withClock(program, this), { scheduler })
    const isDone = (): boolean => fiber.unsafePoll() !== null
    await this.#advanceUntil(isDone)
    const exit = fiber.unsafePoll()
    if (exit !== null) return exit
    fiber.unsafeInterruptAsFork(FiberId.none)
    await this.#advanceUntil(isDone)
    return undefined
  }

  async #advanceUntil(isDone: () => boolean): Promise<void> {
    for (this.#tasksLeft = maxTasks; this.#tasksLeft > 0;) {
      this.#runTasks()
      await nextTick()
      if (this.#tasks.length > 0) continue
      const timer = isDone() ? undefined : this.#timers.pop()
      if (timer === undefined) return
      this.#now = timer.at
      timer.wake()
    }
  }

  #runTasks(): void {
    while (this.#tasks.length > 0 && this.#tasksLeft > 0) {
      const tasks = this.#tasks
      this.#tasks = []
      this.#tasksLeft -= tasks.length
      for (const task of tasks) task()
    }
  }
}
