import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { Service } from "../service.js"
import { channel } from "../table.js"
import type { Run } from "./database.js"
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
const longestListenWait = 300_000

/** Makes a `Sleeper` that enqueues wake: directly in this process, and through NOTIFY from others. */
export const makeSleeper = (
  { relays, sql, table }: Service,
  settings: RelaySettings,
  run: Run
): Effect.Effect<Sleeper, never, Scope.Scope> =>
  Effect.gen(function* () {
    const woken = Effect.unsafeMakeLatch()
    const deaf = Effect.unsafeMakeLatch()
    let length = shortestSleep
    let sleeping = 0
    let awaitingNotify = false
    let listenWait = 0
    const busy = (): void => void (length = shortestSleep)
    const wake = (): void => {
      busy()
      woken.unsafeOpen()
    }

    // A short sleep is left alone, or a busy outbox would be searched once for every enqueue.
    const nudge = (): void => (sleeping > shortestSleep ? wake() : busy())

    const onNotify = (name: string): Effect.Effect<void> =>
      Effect.sync(() => {
        awaitingNotify = false
        listenWait = 0
        if (name === table.name) wake()
      })
    // `PgClient.listen` neither reconnects nor fails when its connection ends. The only sign is a NOTIFY that was
    // sent and not heard. Behind PgBouncer none is ever heard, so the wait to listen again grows.
    const listen = Effect.gen(function* () {
      deaf.unsafeClose()
      const listening = Effect.exit(Stream.runForEach(sql.listen(channel), onNotify))
      // Its clean-up waits for the connection, which may be silent.
      yield* Effect.raceFirst(Effect.disconnect(listening), deaf.await)
      listenWait = Math.min(longestListenWait, Math.max(1000, 2 * listenWait))
      yield* Effect.sleep(listenWait)
    })
    if (settings.listen) yield* Effect.forkScoped(Effect.interruptible(Effect.forever(listen)))
    yield* Effect.acquireRelease(
      Effect.sync(() => relays.add(nudge)),
      () => Effect.sync(() => relays.delete(nudge))
    )

    const asleep = `'${table.sibling("asleep")}'`
    const askForNotify = Effect.map(
      run(`SELECT setval(${asleep}, 1) WHERE pg_sequence_last_value(${asleep}) IS DISTINCT FROM 1`),
      (changed) => {
        if (changed.length > 0 && awaitingNotify) deaf.unsafeOpen()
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
