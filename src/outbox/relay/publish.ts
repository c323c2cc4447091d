import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import { backoff } from "../../core/backoff.js"
import { type Outcome, outcomeOfError, type Service, Unavailable } from "../Publisher.js"
import type { Failure, Results, Row } from "../Store.js"
import type { RelaySettings } from "./options.js"

// No wave starts after this long, so that one key with many messages does not hold up the batch's other keys.
const lastWaveAt = 250
// When the broker is back, no message should sleep on for long.
const maxOutageBackoff = 5000

const retryIn = (row: Row, error: Failure["error"], settings: RelaySettings): number | null => {
  const isRefusal = error._tag === "Unsendable"
  if (isRefusal && row.refusals + 1 >= settings.maxAttempts) return null
  const max = isRefusal ? settings.maxBackoff : Math.min(settings.maxBackoff, maxOutageBackoff)
  return backoff({ min: settings.minBackoff, max }, row.failures)
}

/** Cuts rows into waves: the first has every key's first message, and every message without a key. */
const toWaves = (rows: ReadonlyArray<Row>): ReadonlyArray<ReadonlyArray<Row>> => {
  const waves: Array<Array<Row>> = []
  const depths = new Map<string, number>()
  for (const row of rows) {
    const depth = row.keyHash === undefined ? 0 : (depths.get(row.keyHash) ?? 0)
    if (row.keyHash !== undefined) depths.set(row.keyHash, depth + 1)
    const wave = (waves[depth] ??= [])
    wave.push(row)
  }
  return waves
}

/** A message that failed before goes alone: if it is what makes a call hang or fail, it takes no other with it again. */
const toCalls = (wave: ReadonlyArray<Row>): ReadonlyArray<ReadonlyArray<Row>> => {
  const fresh = wave.filter((row) => row.failures === 0)
  const retries = wave.filter((row) => row.failures > 0).map((row) => [row])
  return fresh.length === 0 ? retries : [fresh, ...retries]
}

/**
 * Publishes a batch, writing to `results` as it goes so that an interruption loses nothing. A key's next message is
 * sent only once the one before is confirmed.
 */
export const publishBatch = (
  publisher: Service,
  settings: RelaySettings,
  rows: ReadonlyArray<Row>,
  results: Results
): Effect.Effect<void> => {
  const timeout = settings.publishTimeout
  const failedKeys = new Set<string | undefined>()
  const unanswered = new Set<ReadonlyArray<Row>>()

  const record = (part: ReadonlyArray<Row>, outcomeAt: (index: number) => Outcome | undefined): void => {
    if (!unanswered.delete(part)) return
    part.forEach((row, index) => {
      const outcome = outcomeAt(index)
      if (outcome === "confirmed") return void results.confirmed.push(row)
      const error = outcomeOfError(outcome)
      results.failed.push({ row, error, retryIn: retryIn(row, error, settings) })
      failedKeys.add(row.keyHash)
    })
  }

  // A failed call blames no one message, unless it held only one.
  const recordFailure = (part: ReadonlyArray<Row>, cause: Cause.Cause<unknown>): void => {
    const error = outcomeOfError(Cause.squash(cause))
    const outcome = part.length === 1 ? error : new Unavailable({ message: error.message, cause: error.cause })
    record(part, () => outcome)
  }

  const call = (part: ReadonlyArray<Row>): Effect.Effect<void> => {
    unanswered.add(part)
    return Effect.suspend(() => publisher.publish(part.map((row) => row.message))).pipe(
      Effect.map((outcomes) => {
        if (outcomes.length === part.length) return record(part, (index) => outcomes[index])
        throw new RangeError(`The Publisher gave ${outcomes.length} outcomes for ${part.length} messages`)
      }),
      Effect.catchAllCause((cause) => Effect.sync(() => recordFailure(part, cause)))
    )
  }

  const publishWaves = Effect.gen(function* () {
    const clock = yield* Effect.clock
    const started = clock.unsafeCurrentTimeMillis()
    for (const wave of toWaves(rows)) {
      const calls = toCalls(wave.filter((row) => !failedKeys.has(row.keyHash)))
      if (calls[0] === undefined) return
      yield* calls.length === 1 ? call(calls[0]) : Effect.forEach(calls, call, { concurrency: "unbounded" })
      if (clock.unsafeCurrentTimeMillis() - started > lastWaveAt) return
    }
  })

  return publishWaves.pipe(
    // A publisher that ignores interruption is left behind.
    Effect.disconnect,
    // One timer serves every wave, since none starts after `lastWaveAt`.
    Effect.timeoutFail({
      duration: lastWaveAt + timeout,
      onTimeout: () => new Unavailable({ message: `The broker did not confirm within publishTimeout (${timeout} ms)` })
    }),
    Effect.catchAllCause((cause) => Effect.sync(() => unanswered.forEach((part) => recordFailure(part, cause))))
  )
}
