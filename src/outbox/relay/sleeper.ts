import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Service } from "../service.js"
import { type Run, textLiteral } from "./database.js"
import { listen } from "./listener.js"
import type { RelaySettings } from "./options.js"

/** How a relay waits for work. */
interface Sleeper {
  /** Sleeps until woken, and twice as long at most as last time, up to `pollInterval`. */
  readonly sleep: Effect.Effect<void, SqlError>
  /** Says that there was work, so the next sleep is short. */
  readonly busy: () => void
  /** Ends this sleep or the next. */
  readonly wake: () => void
}

const shortestSleep = 10
// Only a relay this idle asks for a NOTIFY, so a busy outbox sends none.
const notifyAfter = 40

/** Makes a `Sleeper` that enqueues wake: directly in this process, and through NOTIFY from others. */
export const makeSleeper = (
  { relays, sql, table }: Service,
  settings: RelaySettings,
  run: Run
): Effect.Effect<Sleeper, never, Scope.Scope> =>
  Effect.gen(function* () {
    const woken = Effect.unsafeMakeLatch()
    let length = shortestSleep
    let sleeping = 0
    let awaitingNotify = false
    const busy = (): void => void (length = shortestSleep)
    const wake = (): void => {
      busy()
      woken.unsafeOpen()
    }

    // A short sleep is left alone, or a busy outbox would be searched once for every enqueue.
    const nudge = (): void => (sleeping > shortestSleep ? wake() : busy())

    const hear = (name: string): void => {
      awaitingNotify = false
      if (name === table.name || name === table.unqualified) wake()
    }
    const listener = settings.listen ? yield* listen(sql, hear) : undefined
    yield* Effect.acquireRelease(
      Effect.sync(() => relays.add(nudge)),
      () => Effect.sync(() => relays.delete(nudge))
    )

    const asleep = `${textLiteral(table.sibling("asleep"))}::regclass`
    const askForNotify = Effect.map(
      run(`SELECT setval(${asleep}, 1) WHERE pg_sequence_last_value(${asleep}) IS DISTINCT FROM 1`),
      (changed) => {
        if (changed.length > 0 && awaitingNotify) listener?.missed()
        awaitingNotify = true
      }
    )
    const sleep = Effect.gen(function* () {
      sleeping = Math.min(length, settings.pollInterval)
      length = 2 * sleeping
      if (settings.listen && sleeping >= notifyAfter) yield* askForNotify
      yield* Effect.timeoutOption(woken.await, sleeping)
      sleeping = 0
      woken.unsafeClose()
    })
    return { sleep, busy, wake }
  })
