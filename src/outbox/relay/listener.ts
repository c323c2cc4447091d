import type { PgClient } from "@effect/sql-pg/PgClient"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { channel } from "../table.js"

type Hear = (table: string) => void

/** A client's one LISTEN. */
export interface Listener {
  /** Says that a NOTIFY was sent and not heard, which is the only sign that the connection has ended. */
  readonly missed: () => void
}

interface Shared extends Listener {
  readonly hearers: Set<Hear>
  readonly fiber: Fiber.Fiber<never>
}

const longestWait = 300_000

// `PgClient.listen` has one connection for all its callers. The first to stop would UNLISTEN for them all, and a dead
// connection is replaced only once all have let go of it.
const listeners = new WeakMap<PgClient, Shared>()

const start = (sql: PgClient): Shared => {
  const hearers = new Set<Hear>()
  const deaf = Effect.unsafeMakeLatch()
  let wait = 0
  const onNotify = (table: string): Effect.Effect<void> =>
    Effect.sync(() => {
      wait = 0
      for (const hear of hearers) hear(table)
    })
  const untilDeaf = Effect.gen(function* () {
    deaf.unsafeClose()
    const listening = Effect.exit(Stream.runForEach(sql.listen(channel), onNotify))
    // Its clean-up waits for the connection, which may be silent.
    yield* Effect.raceFirst(Effect.disconnect(listening), deaf.await)
    // Behind PgBouncer nothing is ever heard, so the wait grows.
    wait = Math.min(longestWait, Math.max(1000, 2 * wait))
    yield* Effect.sleep(wait)
  })
  const shared = { hearers, missed: () => deaf.unsafeOpen(), fiber: Effect.runFork(Effect.forever(untilDeaf)) }
  listeners.set(sql, shared)
  return shared
}

/** Calls `hear` with the table that each NOTIFY names, until the Scope closes. */
export const listen = (sql: PgClient, hear: Hear): Effect.Effect<Listener, never, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.sync(() => {
      const shared = listeners.get(sql) ?? start(sql)
      shared.hearers.add(hear)
      return shared
    }),
    ({ fiber, hearers }) => {
      hearers.delete(hear)
      if (hearers.size > 0) return Effect.void
      listeners.delete(sql)
      return Fiber.interrupt(fiber)
    }
  )
