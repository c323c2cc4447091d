import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import * as LogLevel from "effect/LogLevel"
import type { Call } from "./Call.js"

/** Runs `body` in a span, if the caller is traced. A span costs more than the rest of a call. */
export const traced = <A, E, R>(call: Call, body: (call: Call) => Effect.Effect<A, E, R>): Effect.Effect<A, E, R> => {
  if (call.fiber.currentSpan === undefined) return body(call)
  const { namespace } = call.input
  return Effect.useSpan(`idempotency ${namespace.name || namespace.tier}`, { captureStackTrace: false }, (span) => {
    span.attribute("idempotency.tier", namespace.tier)
    if (call.key !== undefined) span.attribute("idempotency.key", call.key)
    call.span = span
    return body(call)
  })
}

/** A group of messages counts its own. */
export const noteRun = (call: Call): void => {
  if (call.isGroup) return
  if (call.key === undefined) call.metrics.keyless(1)
  else call.metrics.runs(1)
  call.span?.attribute("idempotency.replayed", false)
}

/** Counts a skipped handler and logs its key, then goes on with `replay`. */
export const noteSkip = <A, E>(call: Call, key: string, replay: Effect.Effect<A, E>): Effect.Effect<A, E> => {
  call.metrics.replays(1)
  call.span?.attribute("idempotency.replayed", true)
  if (call.fiber.getFiberRef(FiberRef.currentMinimumLogLevel).ordinal > LogLevel.Debug.ordinal) return replay
  return Effect.zipRight(
    Effect.annotateLogs(Effect.logDebug("Skipped a duplicate of a processed key"), { key }),
    replay
  )
}

export const warnNotStored = (call: Call, why: string): Effect.Effect<void> =>
  Effect.logWarning(`The result was not stored, because ${why}. Duplicates get ResultUnavailable`).pipe(
    Effect.annotateLogs({ key: call.key })
  )
