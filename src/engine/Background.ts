import type * as Clock from "effect/Clock"
import * as Context from "effect/Context"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Fiber from "effect/Fiber"
import * as FiberId from "effect/FiberId"
import * as Runtime from "effect/Runtime"

/** Where a Layer's own work runs: on the Layer's clock and logger, outside any caller's transaction or span. */
export class Background {
  readonly #runtime: Runtime.Runtime<never>
  readonly #origin: bigint

  constructor(
    runtime: Runtime.Runtime<never>,
    readonly clock: Clock.Clock
  ) {
    this.#runtime = Runtime.make({
      context: Context.empty(),
      fiberRefs: runtime.fiberRefs,
      runtimeFlags: Runtime.defaultRuntimeFlags
    })
    this.#origin = clock.unsafeCurrentTimeNanos()
  }

  /** Milliseconds that never jump when the wall clock is set. */
  now(): number {
    return Math.round(Number(this.clock.unsafeCurrentTimeNanos() - this.#origin) / 1e4) / 100
  }

  fork<A, E>(effect: Effect.Effect<A, E>): Fiber.RuntimeFiber<A, E> {
    return Runtime.runFork(this.#runtime, effect)
  }
}

// How long an alarm with nothing left to do can keep the process alive.
const linger = 1000
// Node's timers cannot count past 24 days.
const longestSleep = 86_400_000

/**
 * One timer for many deadlines, since a timer for each call would cost more than the call.
 * `ring` does what is due and returns the next time to ring. It may be called early.
 */
export class Alarm {
  #at = Infinity
  #distant = false
  #sleeper: Fiber.RuntimeFiber<void> | undefined

  constructor(
    private readonly background: Background,
    private readonly ring: (now: number) => number
  ) {}

  /** Rings no later than `at`. `now` may be stale: the clock is read only if a timer has to be made. */
  set(at: number, now: number): void {
    this.#arm(Math.min(at, now + linger))
  }

  /** Nothing is due any more. A near ring is left to fire, so that a run of short calls shares one timer. */
  rest(): void {
    if (this.#distant) this.cancel()
  }

  cancel(): void {
    this.#sleeper?.unsafeInterruptAsFork(FiberId.none)
    this.#sleeper = undefined
    this.#at = Infinity
    this.#distant = false
  }

  #arm(at: number): void {
    if (at >= this.#at) return
    const now = this.background.now()
    this.cancel()
    this.#at = at
    this.#distant = at > now + linger
    const delay = Math.min(Math.max(Math.ceil(at - now), 1), longestSleep)
    this.#sleeper = this.background.fork(
      Effect.map(this.background.clock.sleep(Duration.millis(delay)), () => this.#fire())
    )
  }

  #fire(): void {
    this.#sleeper = undefined
    this.cancel()
    this.#arm(this.ring(this.background.now()))
  }
}
