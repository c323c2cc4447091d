import type { PgClient } from "@effect/sql-pg/PgClient"
import * as Effect from "effect/Effect"
import { globalValue } from "effect/GlobalValue"
import * as RcMap from "effect/RcMap"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { Rows } from "../../compat/postgres.js"
import { backoff } from "../../core/backoff.js"
import { literal } from "../../sql/query.js"
import type { Service } from "../service.js"
import type { Store } from "../Store.js"
import { channel } from "../table.js"

// Behind PgBouncer nothing is ever heard, so the pause grows long.
const reconnectPauses = { min: 1000, max: 300_000 }

/** Passes each NOTIFY's table to `subscribers`. Opening `missedOne` makes it connect again. */
const listen = (sql: PgClient) =>
  Effect.gen(function* () {
    const subscribers = new Set<(table: string) => void>()
    const missedOne = yield* Effect.makeLatch()
    let failures = 0
    const onNotify = (table: string): void => {
      failures = 0
      for (const subscriber of subscribers) subscriber(table)
    }
    const listening = Stream.runDrain(Stream.map(sql.listen(channel), onNotify))
    const untilMissed = Effect.gen(function* () {
      yield* missedOne.close
      // Disconnected, because its clean-up waits for the connection, which may be silent.
      yield* Effect.raceFirst(Effect.disconnect(Effect.exit(listening)), missedOne.await)
      yield* Effect.sleep(backoff(reconnectPauses, failures++))
    })
    yield* Effect.forkScoped(Effect.interruptible(Effect.forever(untilMissed)))
    return { subscribers, missedOne }
  })

// One for each client. `PgClient.listen` has one connection for all its callers: the first to stop would UNLISTEN for
// them all, and a dead connection is replaced only once all have let go of it.
const listeners = globalValue("effect-idempotency/outboxListeners", () =>
  Effect.runSync(Effect.flatMap(Scope.make(), (scope) => Scope.extend(RcMap.make({ lookup: listen }), scope)))
)

const addWhileOpen = <A>(set: Set<A>, member: A): Effect.Effect<unknown, never, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.sync(() => set.add(member)),
    () => Effect.sync(() => set.delete(member))
  )

/** Hears of enqueues: directly from this process, and with `shouldListen` through NOTIFY from others. */
export const watch = (
  { relays, sql, table }: Service,
  shouldListen: boolean,
  run: (statement: string) => Rows,
  onEnqueue: () => void
): ReturnType<Store["watch"]> =>
  Effect.gen(function* () {
    yield* addWhileOpen(relays, onEnqueue)
    if (!shouldListen) return Effect.void
    const { missedOne, subscribers } = yield* RcMap.get(listeners, sql)
    let awaitsNotify = false
    yield* addWhileOpen(subscribers, (name) => {
      awaitsNotify = false
      if (name === table.name || name === table.unqualified) onEnqueue()
    })
    const asleep = `${literal(table.sibling("asleep"))}::regclass`
    const askForNotify = run(`SELECT setval(${asleep}, 1) WHERE pg_sequence_last_value(${asleep}) IS DISTINCT FROM 1`)
    return Effect.map(askForNotify, (changed) => {
      // An enqueue reset the flag, and its NOTIFY never came. That is the only sign that the connection has ended.
      if (changed.length > 0 && awaitsNotify) missedOne.unsafeOpen()
      awaitsNotify = true
    })
  })
