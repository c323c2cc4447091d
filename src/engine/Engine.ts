import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import type * as Scope from "effect/Scope"
import type { Backend } from "../core/Backend.js"
import { Background } from "./Background.js"
import { Batcher } from "./Batcher.js"
import { Deadlines } from "./Deadlines.js"
import { Leases } from "./Leases.js"
import { Retries } from "./Retries.js"
import { Waiters } from "./Waiters.js"

/** The working parts of one Storage. */
export interface Engine {
  readonly backend: Backend
  /** Names this process in its claims. */
  readonly holder: string
  readonly background: Background
  readonly deadlines: Deadlines
  readonly batcher: Batcher
  readonly retries: Retries
  readonly leases: Leases
  readonly waiters: Waiters
}

export const makeEngine = (
  backend: Backend,
  timeout: number,
  holder: string
): Effect.Effect<Engine, never, Scope.Scope> =>
  Effect.gen(function* () {
    const background = new Background(yield* Effect.runtime<never>(), yield* Effect.clock)
    const deadlines = new Deadlines(background, timeout)
    const batcher = new Batcher(backend, background, deadlines)
    const [retries, leases, waiters] = [
      new Retries(background, batcher),
      new Leases(background),
      new Waiters(background)
    ]
    const engine = { backend, holder, background, deadlines, batcher, retries, leases, waiters }
    yield* Effect.addFinalizer(() => close(engine))
    return engine
  })

const closePoll = 10
// A longer gap between polls is a stall of this process, and not the store's silence.
const longestPoll = 100

/** Gives running handlers their `grace`, then waits for storage for as long as it goes on recording what is unsettled. */
const close = Effect.fnUntraced(function* (engine: Engine) {
  const { background, batcher, deadlines, leases, retries, waiters } = engine
  const lastStop = leases.startClosing()
  for (const queue of deadlines.queues) queue.refuse("newWork")
  waiters.close()
  retries.hurry()
  if (!isIdle(engine))
    yield* Fiber.await(background.fork(Effect.race(drained(engine, lastStop), clockStands(background))))
  const unconfirmed = leases.close()
  batcher.close()
  retries.close()
  deadlines.close()
  if (unconfirmed.length === 0) return
  yield* Effect.logError("The Layer closed before storage recorded these runs; a redelivery can repeat them").pipe(
    Effect.annotateLogs({ count: unconfirmed.length, keys: unconfirmed.slice(0, 100) })
  )
})

const isIdle = ({ deadlines, leases, retries }: Engine): boolean =>
  leases.size === 0 && retries.size === 0 && deadlines.idle

const drained = Effect.fnUntraced(function* (engine: Engine, lastStop: number) {
  const { background, batcher, deadlines } = engine
  for (let silence = 0; !isIdle(engine) && silence < deadlines.timeout;) {
    const [polledAt, settlements] = [background.now(), batcher.settlements]
    yield* Effect.sleep(closePoll)
    const now = background.now()
    const isMoving = batcher.settlements > settlements || now <= lastStop
    silence = isMoving ? 0 : silence + Math.min(now - polledAt, longestPoll)
  }
})

// A TestClock that nobody advances any more would never reach the limit.
const clockStands = Effect.fnUntraced(function* (background: Background) {
  for (let seen; seen !== background.now();) {
    seen = background.now()
    yield* Effect.withClock(Effect.sleep("250 millis"), Clock.make())
  }
})
