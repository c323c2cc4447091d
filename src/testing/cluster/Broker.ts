import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberId from "effect/FiberId"
import * as FiberRef from "effect/FiberRef"
import type * as Scope from "effect/Scope"
import { isIdempotencyError, type NextStep } from "../../core/Errors.js"
import type { DurationInput } from "../../core/options.js"
import type { Storage } from "../../Storage.js"
import { makeNetwork, millisOf } from "../faults.js"
import { type Delivery, type DeliveryFault, type Schedule, workers } from "../schedules.js"
import type { Log } from "./Log.js"
import { type Trap, Worker, type World } from "./Worker.js"

/** One delivery of a message to a worker. */
export interface Attempt {
  readonly id: number
  readonly message: number
  readonly worker: Pick<Worker<never>, "id" | "note" | "step">
}

type Handle<R> = (attempt: Attempt) => Effect.Effect<unknown, unknown, R | Storage>

/** The delivery that the running code belongs to. */
export const currentAttempt: FiberRef.FiberRef<Attempt | undefined> = FiberRef.unsafeMake<Attempt | undefined>(
  undefined
)

// The pauses triple, so the last one outlasts any sane claim.
const maxRedeliveries = 14
const firstPause = 250

const nextStep = (exit: Exit.Exit<unknown, unknown>): NextStep => {
  if (Exit.isSuccess(exit)) return "ack"
  const error = Cause.squash(exit.cause)
  return isIdempotencyError(error) ? error.next : "retry"
}

const millisOrZero = (duration: DurationInput | undefined): number => (duration === undefined ? 0 : millisOf(duration))

/** An at-least-once broker and its workers. It delivers as a schedule says, and again until each message is acked. */
export class Broker<R> {
  readonly workers: Array<Worker<R>> = []
  readonly #slots = new Map<number, Worker<R>>()
  readonly #settled = new Set<number>()
  /** What each worker is handling, and how to have it delivered again. */
  readonly #unacked = new Map<Attempt, () => void>()
  readonly #idle = Effect.unsafeMakeLatch(true)
  #jobs = 0
  #attempts = 0

  /** Closing the Scope clears away what crashed workers left. */
  static make<R>(
    store: World<R>["store"],
    log: Log,
    schedule: Schedule,
    handle: Handle<R>
  ): Effect.Effect<Broker<R>, never, R | Scope.Scope> {
    return Effect.gen(function* () {
      const network = yield* makeNetwork(millisOrZero(schedule.latency))
      const broker = new Broker({ runtime: yield* Effect.runtime<R>(), store, network, log }, handle)
      yield* Effect.addFinalizer(() =>
        Effect.sync(() => {
          log.seal()
          for (const worker of broker.workers) worker.bury()
        })
      )
      return broker
    })
  }

  private constructor(
    private readonly world: World<R>,
    private readonly handle: Handle<R>
  ) {}

  /** Ends when every message is acked, dead-lettered or given up, and no handler runs. */
  deliver(messages: number, deliveries: ReadonlyArray<Delivery>): Effect.Effect<void> {
    return Effect.gen(this, function* () {
      const left = new Set(Array(messages).keys())
      for (const delivery of deliveries) {
        const pause = millisOrZero(delivery.after)
        if (pause > 0) yield* Effect.sleep(pause)
        left.delete(delivery.message)
        this.#deliver(delivery, 0)
      }
      for (const message of left) this.#deliver({ message }, 0)
      yield* this.#idle.await
    })
  }

  /** Closes the Storage Layer of every worker that still runs. */
  shutDown(): Effect.Effect<void> {
    return Effect.suspend(() => {
      for (const worker of this.workers) if (worker.state === "running") this.#inBackground(worker.close())
      return this.#idle.await
    })
  }

  /** Fails the storage calls that still wait for a lost reply. */
  hangUp(): void {
    this.world.network.fibers.end()
  }

  #deliver({ fault, message, storageFaults = [], worker: slot = 0 }: Delivery, redeliveries: number): void {
    const worker = this.#workerIn(slot)
    const attempt: Attempt = { id: ++this.#attempts, message, worker }
    let isRedelivered = redeliveries >= maxRedeliveries
    const redeliver = (): void => {
      if (isRedelivered) return
      isRedelivered = true
      this.#later(firstPause * 3 ** redeliveries, () => {
        if (!this.#settled.has(message)) this.#deliver({ message, worker: (slot + 1) % workers }, redeliveries + 1)
      })
    }
    this.#unacked.set(attempt, redeliver)
    this.#count(1)
    if (worker.isStill) redeliver()
    worker.storageFaults.push(...storageFaults.map((each) => each ?? undefined))
    const interrupt = (): void => {
      if (!this.#unacked.has(attempt) || worker.state === "crashed") return
      worker.note({ _tag: "Interrupted", attempt: attempt.id })
      fiber.unsafeInterruptAsFork(FiberId.none)
    }
    const trap = this.#trap(fault, worker, interrupt)

    const handle = Effect.suspend(() => {
      worker.note({ _tag: "Delivered", attempt: attempt.id, message })
      if (trap !== undefined) worker.traps.add(trap)
      return worker.withStorage(this.handle(attempt))
    })
    const finish = (exit: Exit.Exit<unknown, unknown>): void => {
      const wanted = nextStep(exit)
      const next = fault?._tag === "LostAck" && wanted !== "retry" ? "lost" : wanted
      worker.note({ _tag: "Finished", attempt: attempt.id, message, exit, next })
      if (next === "retry" || next === "lost") redeliver()
      else this.#settled.add(message)
      if (this.#unacked.delete(attempt)) this.#count(-1)
    }
    const beforeAck = Effect.suspend(() => {
      if (trap !== undefined && fault?._tag !== "Interrupt") worker.spring(trap)
      return worker.isStill ? Effect.yieldNow() : Effect.void
    })
    // It starts with a yield, so that a frozen worker's delivery waits for the thaw.
    const fiber = worker.fibers.fork(
      Effect.uninterruptibleMask((restore) =>
        Effect.yieldNow().pipe(
          Effect.zipRight(FiberRef.set(currentAttempt, attempt)),
          Effect.zipRight(Effect.exit(restore(handle))),
          Effect.flatMap((exit) => Effect.map(beforeAck, () => finish(exit)))
        )
      )
    )
  }

  #trap(fault: DeliveryFault | undefined, worker: Worker<R>, interrupt: () => void): Trap | undefined {
    if (fault === undefined || fault._tag === "LostAck") return undefined
    const strike = fault._tag === "Interrupt" ? interrupt : () => this.#strike(fault, worker)
    const delay = millisOrZero(fault.delay)
    return { steps: fault.step, spring: delay === 0 ? strike : () => this.#later(delay, strike) }
  }

  #strike(fault: DeliveryFault, worker: Worker<R>): void {
    if (worker.state !== "running") return
    if (fault._tag === "Shutdown") return this.#inBackground(worker.close())
    if (fault._tag === "Crash") worker.crash()
    else if (fault._tag === "Freeze" && !worker.isStill) {
      worker.freeze()
      this.#later(millisOf(fault.duration), () => worker.thaw())
    }
    for (const [attempt, redeliver] of this.#unacked) {
      if (attempt.worker !== worker) continue
      redeliver()
      if (fault._tag === "Crash" && this.#unacked.delete(attempt)) this.#count(-1)
    }
  }

  #workerIn(slot: number): Worker<R> {
    let worker = this.#slots.get(slot)
    if (worker?.state !== "running") {
      worker = new Worker(this.workers.length + 1, this.world)
      this.workers.push(worker)
      this.#slots.set(slot, worker)
    }
    return worker
  }

  #later(millis: number, act: () => void): void {
    this.#inBackground(Effect.map(Effect.sleep(Duration.millis(millis)), act))
  }

  #inBackground(job: Effect.Effect<unknown>): void {
    this.#count(1)
    this.world.network.fibers.fork(job).addObserver(() => this.#count(-1))
  }

  #count(jobs: number): void {
    this.#jobs += jobs
    if (this.#jobs === 0) this.#idle.unsafeOpen()
    else this.#idle.unsafeClose()
  }
}
