import { setTimeout as sleep } from "node:timers/promises"
import type { Contestant } from "../../harness/contestant.js"
import { expectCount } from "../../harness/contestant.js"

/** The backlog of a round is this many messages for each second asked for. */
const messagesPerSecond = 200_000

export interface Relay {
  /** Commits messages whose payloads are `{ order }`, for each order from 0 to `count` - 1, and analyzes the table. */
  readonly fill: (count: number) => Promise<unknown>
  /** Starts relaying to a publisher that only calls `deliver`, and resolves to what stops it. */
  readonly start: (deliver: (order: number) => void) => Promise<() => Promise<unknown>>
  /** Whether the database still counts any message as unsent. */
  readonly hasUnsent: () => Promise<boolean>
  readonly close: () => Promise<unknown>
}

/** Times a relay from its start to the last delivery of a backlog. Each message must come once, and be marked sent. */
export const relayContestant = (relay: Relay): Contestant => ({
  run: async (_, budget) => {
    const calls = Math.ceil(budget.seconds * messagesPerSecond)
    await relay.fill(calls)
    const deliveries = new Uint8Array(calls)
    let delivered = 0
    let finish: (at: number) => void
    const finished = new Promise<number>((resolve) => (finish = resolve))

    const began = performance.now()
    const stop = await relay.start((order) => {
      deliveries[order] = 1
      if (++delivered === calls) finish(performance.now())
    })
    const seconds = ((await finished) - began) / 1000

    while (await relay.hasUnsent()) await sleep(10)
    await stop()
    expectCount("deliveries", delivered, calls)
    expectCount("messages delivered", deliveries.filter(Boolean).length, calls)
    return { calls, seconds }
  },
  close: relay.close
})
