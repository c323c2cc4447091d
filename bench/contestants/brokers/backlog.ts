import { randomUUID } from "node:crypto"
import type * as Layer from "effect/Layer"
import type { Storage } from "effect-idempotency"
import type { Open, Setting } from "../../harness/contestant.js"
import { expectCount } from "../../harness/contestant.js"
import type { Handling } from "./guarded.js"

/** The backlog of a round is this many messages for each second asked for. */
const messagesPerSecond = 10_000

export type Deliver = (order: number) => void
export type Stop = () => Promise<unknown>

/** A broker, through its own client. Both consumers read the same plain messages: `{ order }` under a random UUID. */
export interface Broker {
  /** Makes a queue that holds these messages. */
  readonly fill: (queue: string, messages: ReadonlyArray<{ id: string; order: number }>) => Promise<unknown>
  /** The consumer that the client's documentation shows: parse, handle, ack. */
  readonly unguarded: (queue: string, deliver: Deliver) => Promise<Stop>
  readonly guarded: (queue: string, handling: Handling) => Promise<Layer.Layer<never, unknown, Storage.Storage>>
  /** Deletes the queue, and says how many of its messages were not acked. */
  readonly remove: (queue: string) => Promise<number>
  readonly close: Stop
}

/** Times a consumer from the first delivery of a backlog to its last. Each message must come once, and be acked. */
export const consumerContestant =
  (connect: (url: string, setting: Setting) => Promise<Broker>): Open =>
  async (setting) => {
    const broker = await connect(setting.brokerUrl!, setting)
    const ours =
      setting.variant === "unguarded" ? undefined : await (await import("./guarded.js")).open(setting, broker)
    return {
      run: async (_, budget) => {
        const queue = randomUUID()
        const count = Math.ceil(budget.seconds * messagesPerSecond) + 1
        await broker.fill(
          queue,
          Array.from({ length: count }, (_, order) => ({ id: randomUUID(), order }))
        )
        const orders: Array<number> = []
        let began = 0
        let finish: (at: number) => void
        const finished = new Promise<number>((resolve) => (finish = resolve))
        const stop = await (ours?.consume ?? broker.unguarded)(queue, (order) => {
          if (orders.push(order) === 1) began = performance.now()
          if (orders.length === count) finish(performance.now())
        })
        const seconds = ((await finished) - began) / 1000

        await stop()
        expectCount("handler runs", orders.length, count)
        expectCount("messages handled", new Set(orders).size, count)
        expectCount("messages left unacked", await broker.remove(queue), 0)
        return { calls: count - 1, seconds }
      },
      close: () => Promise.all([ours?.close(), broker.close()])
    }
  }
