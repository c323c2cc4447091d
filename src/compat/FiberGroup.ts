import * as Effect from "effect/Effect"
import type * as Fiber from "effect/Fiber"
import * as FiberId from "effect/FiberId"
import * as FiberRef from "effect/FiberRef"
import * as Runtime from "effect/Runtime"
import * as RuntimeFlags from "effect/RuntimeFlags"
import * as Supervisor from "effect/Supervisor"

/** A group of fibers with everything that they fork, daemons included. */
export class FiberGroup<R = never> extends Supervisor.AbstractSupervisor<void> {
  readonly value: Effect.Effect<void> = Effect.void
  readonly #running = new Set<Fiber.RuntimeFiber<unknown, unknown>>()
  readonly #runtime: Runtime.Runtime<R>
  #ended = false

  constructor(runtime: Runtime.Runtime<R>) {
    super()
    // A Layer is built uninterruptibly, and its fibers would inherit that.
    this.#runtime = Runtime.setFiberRef(runtime, FiberRef.currentSupervisor, this).pipe(
      Runtime.enableRuntimeFlag(RuntimeFlags.Interruption)
    )
  }

  get size(): number {
    return this.#running.size
  }

  fork<A, E>(effect: Effect.Effect<A, E, R>): Fiber.RuntimeFiber<A, E> {
    return Runtime.runFork(this.#runtime, effect)
  }

  /** Interrupts them all, and any that start later. It does not wait, so it needs no clock. */
  end(): void {
    this.#ended = true
    for (const fiber of this.#running) fiber.unsafeInterruptAsFork(FiberId.none)
  }

  override onStart<A, E>(_context: unknown, _effect: unknown, _parent: unknown, fiber: Fiber.RuntimeFiber<A, E>): void {
    this.#running.add(fiber)
    if (this.#ended) queueMicrotask(() => fiber.unsafeInterruptAsFork(FiberId.none))
  }

  override onEnd<A, E>(_exit: unknown, fiber: Fiber.RuntimeFiber<A, E>): void {
    this.#running.delete(fiber)
  }
}
