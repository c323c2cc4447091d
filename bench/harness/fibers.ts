import * as Effect from "effect/Effect"
import type { Meter, Workload } from "./workload.js"

/** Empties a meter with `concurrency` long-lived fibers, as an Effect application would. */
export const fibers = <E, R>(
  meter: Meter,
  concurrency: number,
  call: (order: number) => Effect.Effect<unknown, E, R>,
  workload?: Workload
): Effect.Effect<void, E, R> => {
  const lane = (): Effect.Effect<void, E, R> => {
    let order = 0
    let started = 0
    return Effect.whileLoop({
      while: () => (order = meter.next()) >= 0,
      body: () => {
        started = meter.start()
        return call(order)
      },
      step: (value) => {
        meter.stop(started)
        workload?.check(order, value)
      }
    })
  }
  return Effect.all(Array.from({ length: concurrency }, lane), { concurrency: "unbounded", discard: true })
}
