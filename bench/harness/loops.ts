import type { Contestant } from "./contestant.js"
import type { Meter, Workload } from "./workload.js"

/** Empties a meter with `concurrency` async loops, as a promise-based application would. */
export const loops =
  (concurrency: number, call: (order: number, lane: number) => Promise<unknown>, workload?: Workload) =>
  (meter: Meter): Promise<unknown> =>
    Promise.all(
      Array.from({ length: concurrency }, async (_, lane) => {
        for (let order = meter.next(); order >= 0; order = meter.next()) {
          const started = meter.start()
          const value = await call(order, lane)
          meter.stop(started)
          workload?.check(order, value)
        }
      })
    )

interface Guarded {
  /** Processes an order and resolves to its receipt. */
  readonly call: (order: number) => Promise<unknown>
  /** Drops what the process itself remembers, before each round. The harness empties the servers. */
  readonly reset?: () => unknown
  readonly close: () => Promise<unknown>
}

/** A contestant from a promise-based guard. */
export const promiseContestant = (workload: Workload, { call, reset, close }: Guarded): Contestant => ({
  run: async (phase, budget) => {
    if (phase === "first") await reset?.()
    return workload.measure(phase, budget, loops(workload.work.concurrency, call, workload))
  },
  close
})
