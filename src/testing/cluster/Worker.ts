import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import * as FiberRefs from "effect/FiberRefs"
import * as HashSet from "effect/HashSet"
import * as Logger from "effect/Logger"
import * as Runtime from "effect/Runtime"
import * as Scheduler from "effect/Scheduler"
import * as Scope from "effect/Scope"
import { FiberGroup } from "../../compat/FiberGroup.js"
import { type Backend, type Operation, Reply } from "../../core/Backend.js"
import * as Storage from "../../Storage.js"
import { breakBackend, type Network, repliesOf, type StorageFault } from "../faults.js"
import type { Happening, Log } from "./Log.js"

type Operations = ReadonlyArray<Operation>
type Replies = ReadonlyArray<Reply>

/** What the workers of one run share. */
export interface World<R> {
  readonly runtime: Runtime.Runtime<R>
  readonly store: Pick<Storage.Service, "backend" | "options">
  readonly network: Network
  readonly log: Log
}

/** A fault that waits for a worker to take some steps. */
export interface Trap {
  steps: number
  readonly spring: () => void
}

/**
 * One simulated process, with a Storage of its own. Its fibers have their own Scheduler, so that it can stop as a real
 * process does: between any two instructions that wait, without running a finalizer.
 */
export class Worker<R> {
  readonly fibers: FiberGroup<R>
  /** For its next storage operations. */
  readonly storageFaults: Array<StorageFault | undefined> = []
  readonly traps: Set<Trap> = new Set()
  state: "running" | "closing" | "crashed" | "buried" = "running"
  readonly #log: Log
  readonly #scheduler: Scheduler.Scheduler
  readonly #started: Fiber.RuntimeFiber<{ storage: Storage.Service; scope: Scope.CloseableScope }>
  /** The tasks that are due while it stands still. */
  #held: Array<Scheduler.Task> | undefined

  constructor(
    readonly id: number,
    world: World<R>
  ) {
    const { log, runtime, store } = world
    this.#log = log
    this.#scheduler = FiberRefs.getOrDefault(runtime.fiberRefs, FiberRef.currentScheduler)
    const scheduler = Scheduler.make((task, priority) => this.#schedule(task, priority))
    const logger = Logger.make(({ logLevel, message }) =>
      this.note({
        _tag: "Note",
        text: `logs ${logLevel.label}: ${Array.isArray(message) ? message.join(" ") : message}`
      })
    )
    this.fibers = new FiberGroup(
      runtime.pipe(
        Runtime.setFiberRef(FiberRef.currentScheduler, scheduler),
        Runtime.setFiberRef(FiberRef.currentLoggers, HashSet.make(logger))
      )
    )
    const make = Storage.make(this.#connect(world), { ...store.options, holder: `worker ${id}` })
    this.#started = this.fibers.fork(
      Effect.flatMap(Scope.make(), (scope) => Effect.map(Scope.extend(make, scope), (storage) => ({ storage, scope })))
    )
  }

  get isStill(): boolean {
    return this.#held !== undefined
  }

  /** A point at which a fault can strike. */
  readonly step: Effect.Effect<void> = Effect.suspend(() => {
    for (const trap of this.traps) if (trap.steps-- === 0) this.spring(trap)
    return this.isStill ? Effect.yieldNow() : Effect.void
  })

  spring(trap: Trap): void {
    if (this.traps.delete(trap)) trap.spring()
  }

  note(happening: Happening): void {
    this.#log.add(this.id, happening)
  }

  withStorage<A, E>(effect: Effect.Effect<A, E, R | Storage.Storage>): Effect.Effect<A, E, R> {
    return Effect.flatMap(Effect.flatten(this.#started.await), ({ storage }) =>
      Effect.provideService(effect, Storage.Storage, storage)
    )
  }

  crash(): void {
    this.state = "crashed"
    this.#held ??= []
    this.note({ _tag: "Crashed" })
  }

  freeze(): void {
    this.#held = []
    this.note({ _tag: "Frozen" })
  }

  thaw(): void {
    if (this.state === "crashed") return
    this.note({ _tag: "Thawed" })
    this.#resume()
  }

  /** Closes its Storage Layer. */
  close(): Effect.Effect<unknown> {
    this.state = "closing"
    const close = Effect.gen(this, function* () {
      if (this.isStill) yield* Effect.yieldNow()
      const { scope } = yield* Effect.flatten(this.#started.await)
      this.note({ _tag: "Closing" })
      yield* Scope.close(scope, Exit.void)
      this.note({ _tag: "Closed" })
    })
    return Fiber.await(this.fibers.fork(close))
  }

  /** Lets the fibers that are left unwind once the run is over, away from the store. Effect would keep them for ever. */
  bury(): void {
    this.state = "buried"
    this.fibers.end()
    this.#resume()
  }

  #schedule(task: Scheduler.Task, priority: number): void {
    this.#scheduler.scheduleTask(() => (this.#held === undefined ? task() : this.#held.push(task)), priority)
  }

  #resume(): void {
    const held = this.#held ?? []
    this.#held = undefined
    for (const task of held) this.#schedule(task, 0)
  }

  /** The store, as this worker sees it: through its faults, with both ends of the wire logged. */
  #connect({ network, store: { backend } }: World<R>): Backend {
    const noteAll = (_tag: "Applied" | "Answered", operations: Operations, replies: Replies): Replies => {
      operations.forEach((operation, index) => this.note({ _tag, operation, reply: replies[index]! }))
      return replies
    }
    const apply: Backend["execute"] = (operations) => {
      const sent = backend.execute(operations)
      if (!Effect.isEffect(sent)) return noteAll("Applied", operations, sent)
      return Effect.map(sent, (replies) => noteAll("Applied", operations, replies))
    }
    const choose = (operation: Operation): StorageFault | undefined => {
      const fault = this.storageFaults.shift()
      this.note({ _tag: "Sent", operation })
      if (fault !== undefined) this.note({ _tag: "Faulted", operation, fault })
      return fault
    }
    const broken = breakBackend({ ...bound(backend), execute: apply }, choose, network)
    const receive = (operations: Operations, sent: ReturnType<Backend["execute"]>): Effect.Effect<Replies, unknown> =>
      Effect.flatMap(repliesOf(sent), (replies) =>
        Effect.map(this.step, () => noteAll("Answered", operations, replies))
      )
    return {
      ...broken,
      execute: (operations) => {
        if (this.state === "buried") return operations.map(() => Reply.unreadable)
        if (this.traps.size > 0 || this.isStill) {
          return Effect.flatMap(this.step, () => receive(operations, broken.execute(operations)))
        }
        const sent = broken.execute(operations)
        return Effect.isEffect(sent) ? receive(operations, sent) : noteAll("Answered", operations, sent)
      }
    }
  }
}

// A backend may be a class instance, whose methods a spread would drop.
const bound = (backend: Backend): Omit<Backend, "execute"> => ({
  batching: backend.batching,
  keyPrefix: backend.keyPrefix,
  inspect: (key) => backend.inspect(key),
  list: (query) => backend.list(query),
  forget: (key, force) => backend.forget(key, force)
})
