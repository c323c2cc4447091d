import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream"
import { connect } from "@nats-io/transport-node"
import { setTimeout as sleep } from "node:timers/promises"
import { consumerContestant } from "./backlog.js"

export default consumerContestant(async (servers, { concurrency }) => {
  const connection = await connect({ servers })
  const js = jetstream(connection, { timeout: 60_000 })
  const { consumers, streams } = await jetstreamManager(connection)
  return {
    fill: async (name, messages) => {
      await streams.add({ name, subjects: [name] })
      await consumers.add(name, { durable_name: "bench", ack_policy: AckPolicy.Explicit })
      await Promise.all(messages.map(({ id, order }) => js.publish(name, JSON.stringify({ order }), { msgID: id })))
    },
    unguarded: async (name, deliver) => {
      const messages = await (
        await js.consumers.get(name, "bench")
      ).consume({
        max_messages: 2 * concurrency,
        callback: (message) => {
          deliver(message.json<{ order: number }>().order)
          message.ack()
        }
      })
      return () => messages.close()
    },
    guarded: async (stream, { handler, options }) =>
      (await import("effect-idempotency/nats")).layerConsumer(handler, {
        ...options,
        connection: { servers },
        stream,
        consumer: "bench"
      }),
    remove: async (name) => {
      const unacked = (): Promise<number> =>
        consumers.info(name, "bench").then((info) => info.num_pending + info.num_ack_pending)
      // The server applies acks in the background.
      for (let tries = 0; tries < 200 && (await unacked()) > 0; tries++) await sleep(10)
      return unacked().finally(() => streams.delete(name))
    },
    close: () => connection.close()
  }
})
