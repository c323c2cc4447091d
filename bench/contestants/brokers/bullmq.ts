import { Queue, Worker } from "bullmq"
import { consumerContestant } from "./backlog.js"

export default consumerContestant(async (url, { concurrency }) => {
  const connection = { url }
  const withQueue = <A>(name: string, use: (queue: Queue) => Promise<A>): Promise<A> => {
    const queue = new Queue(name, { connection })
    return use(queue).finally(() => queue.close())
  }
  return {
    fill: (name, messages) =>
      withQueue(name, (queue) =>
        queue.addBulk(messages.map(({ id, order }) => ({ name: "order", data: { order }, opts: { jobId: id } })))
      ),
    unguarded: async (name, deliver) => {
      const worker = new Worker<{ order: number }>(name, async (job) => deliver(job.data.order), {
        connection,
        concurrency
      })
      return () => worker.close()
    },
    guarded: async (queue, { handler, options }) =>
      (await import("effect-idempotency/bullmq")).layerConsumer(handler, { ...options, connection, queue }),
    // The store is emptied before each round.
    remove: (name) => withQueue(name, (queue) => queue.getJobCountByTypes("waiting", "active", "delayed", "failed")),
    close: async () => {}
  }
})
