import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { backoff } from "../../core/backoff.js"
import type { Store } from "../Store.js"

/** How a relay waits for work. */
interface Sleeper {
  /** Sleeps until woken, and at most twice as long as last time, up to `pollInterval`. */
  readonly sleep: Effect.Effect<void, unknown>
  /** Says that there was work, so the next sleep is short. */
  readonly busy: () => void
  /** Ends this sleep or the next. */
  readonly wake: () => void
}

const shortestSleep = 10
// Only a relay this idle asks other processes to wake it, so a busy outbox does not pay for that.
const longSleep = 40

export const makeSleeper = (store: Store, pollInterval: number): Effect.Effect<Sleeper, never, Scope.Scope> =>
  Effect.gen(function* () {
    const woken = yield* Effect.makeLatch()
    let idleSleeps = 0
    let currentSleep = 0
    const busy = (): void => void (idleSleeps = 0)
    const wake = (): void => {
      busy()
      woken.unsafeOpen()
    }
    // A short sleep is left alone, or a busy outbox would be searched once for every enqueue.
    const askForWakeUp = yield* store.watch(() => (currentSleep > shortestSleep ? wake() : busy()))
    const sleep = Effect.gen(function* () {
      currentSleep = backoff({ min: shortestSleep, max: pollInterval }, idleSleeps++)
      if (currentSleep >= longSleep) yield* askForWakeUp
      yield* Effect.timeoutOption(woken.await, currentSleep)
      currentSleep = 0
      yield* woken.close
    })
    return { sleep, busy, wake }
  })
