import { connect } from "amqplib"
import { setTimeout as sleep } from "node:timers/promises"
import { consumerContestant } from "./backlog.js"

export default consumerContestant(async (url, { concurrency }) => {
  const model = await connect(url, { noDelay: true })
  const admin = await model.createConfirmChannel()
  return {
    fill: async (queue, messages) => {
      await admin.assertQueue(queue, { arguments: { "x-queue-type": "quorum" } })
      for (const { id, order } of messages) {
        admin.sendToQueue(queue, Buffer.from(JSON.stringify({ order })), { messageId: id, persistent: true })
      }
      await admin.waitForConfirms()
    },
    unguarded: async (queue, deliver) => {
      const channel = await model.createChannel()
      await channel.prefetch(2 * concurrency)
      await channel.consume(queue, (message) => {
        deliver(JSON.parse(message!.content.toString()).order)
        channel.ack(message!)
      })
      // Closing at once would drop the acks that a busy quorum queue has its channel keep back.
      return () => sleep(500).then(() => channel.close())
    },
    guarded: async (queue, { handler, options }) =>
      (await import("effect-idempotency/amqp")).layerConsumer(handler, { ...options, connection: url, queue }),
    remove: async (queue) => {
      // The queue applies acks, and takes back what a closed channel left, in the background.
      await sleep(250)
      return (await admin.deleteQueue(queue)).messageCount
    },
    close: () => model.close()
  }
})
