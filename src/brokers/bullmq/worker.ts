import { DelayedError, type Job, type JobJson, UnrecoverableError, Worker, type WorkerOptions } from "bullmq"
import { once } from "node:events"
import type { Adapter } from "../shared/consumer.js"
import type { Handling } from "../shared/handling.js"
import { mayRound } from "../shared/integers.js"
import { bestEffort, patience, within } from "../shared/promises.js"
import { envelopeMark } from "../shared/publisher.js"
import type { Runner } from "../shared/Runner.js"
import type { Delivery } from "../shared/types.js"

/** The return value of a job that a consumer completed. */
export interface JobResult {
  /** The stored key; none for a keyless job. */
  readonly key?: string | undefined
  /** True if the key was processed already, and the handler did not run. */
  readonly skipped: boolean
}

// BullMQ's own telemetry keeps the propagated headers as JSON.
const traceparentOf = (job: Job): string | undefined =>
  /"traceparent":"([^"]*)"/.exec(job.opts.telemetry?.metadata ?? "")?.[1]

/** The JSON of jobs whose data BullMQ may have rounded. */
const sourceTexts = new WeakMap<Job, Buffer>()

class TextKeepingWorker extends Worker<unknown> {
  protected override createJob(stored: JobJson, id: string): Job<unknown> {
    const job = super.createJob(stored, id)
    if (mayRound(stored.data)) sourceTexts.set(job, Buffer.from(stored.data))
    return job
  }
}

const deliveryOf = (job: Job<unknown>, source: string): Delivery => {
  const stamped = `${job.id}@${job.timestamp}`
  const isInteger = /^[1-9]\d*$/.test(job.id!)
  // BullMQ's own ids come again: its count restarts when a queue is obliterated, and a scheduler names each job after
  // its time slot. A producer's id can be an integer too, if it is a long one.
  const isBullMqs = job.repeatJobKey !== undefined || (isInteger && job.opts.jobId !== job.id)
  const [id, formerId] = [isBullMqs ? stamped : job.id!, isInteger ? stamped : job.id!]
  return {
    raw: job,
    body: sourceTexts.get(job) ?? job.data,
    marked: job.name === envelopeMark,
    plain: { id, source, topic: job.queueName, traceparent: traceparentOf(job) },
    former: formerId !== id && job.attemptsStarted > 1 ? { id: formerId, sentAt: job.timestamp } : undefined,
    again: job.stalledCounter > 0 ? { lost: job.stalledCounter, identity: stamped } : undefined
  }
}

// BullMQ also counts the stalls of a killer's bystanders, so this is only for a job that keeps losing its lock and lives.
const maxStalledCount = 1000
const lastLoggedWait = 1024

/** Logs waits 1, 2, 4 and so on. Trimming the log instead would drop the handler's own lines. */
const logWait = (runner: Runner, job: Job, reason: string): void => {
  const wait = job.attemptsStarted - job.attemptsMade
  if (wait > lastLoggedWait || !Number.isInteger(Math.log2(wait))) return
  job
    .log(`Delayed without using an attempt (wait ${wait}). ${reason}`)
    .catch((error: unknown) => runner.warn("A job's log could not be written", error))
}

const processor =
  (runner: Runner, keyOf: Handling["keyOf"], source: string) =>
  async (job: Job<unknown>, token?: string): Promise<JobResult> => {
    // A job whose producer set no `attempts` has 0.
    const verdict = await runner.handle(deliveryOf(job, source), job.attemptsMade, job.opts.attempts || undefined)
    if (verdict._tag === "Ack") return { key: keyOf(verdict.message), skipped: verdict.skipped }
    if (verdict._tag === "Moved") throw verdict.error
    if (verdict._tag === "DeadLetter") throw new UnrecoverableError(verdict.reason)
    if (verdict._tag === "Later" && verdict.failed) {
      // BullMQ reads these from this object to choose between a retry and the failed set. They are not stored.
      job.opts.attempts ||= job.attemptsMade + 2
      job.opts.backoff ??= { type: "fixed", delay: verdict.delay }
      throw new Error(verdict.reason)
    }
    if (verdict._tag === "Later") logWait(runner, job, verdict.reason)
    // Should this fail, the job stalls and comes back, which uses no attempt either.
    await job
      .moveToDelayed(Date.now() + (verdict._tag === "Later" ? verdict.delay : 0), token)
      .catch((error: unknown) => runner.warn("A job could not be delayed", error))
    throw new DelayedError()
  }

export const openWorker =
  (queue: string, options: WorkerOptions): Adapter["open"] =>
  async (runner, keyOf) => {
    const source = `${options.prefix ?? "bull"}/${queue}`
    const worker = new TextKeepingWorker(queue, processor(runner, keyOf, source), {
      maxStalledCount,
      ...options,
      concurrency: runner.concurrency,
      autorun: false
    })
    const onError = (error: unknown): void => runner.warn("BullMQ reported an error", error)
    worker.on("error", onError)
    worker.on("failed", (job, error) => {
      if (job !== undefined && error instanceof UnrecoverableError) void runner.buried(deliveryOf(job, source))
    })
    try {
      await within(patience, once(worker, "ready"))
    } catch (error) {
      await bestEffort(worker.close(true))
      throw error
    }
    const running = worker.run().catch(onError)
    // BullMQ's gentle close waits for Redis, for ever if it is down, and cannot be forced once it has begun.
    runner.closing.addEventListener("abort", () => {
      Promise.all([worker.pause(true), worker.getBackend().disconnectBlocking(false)]).catch(onError)
    })
    return { close: () => bestEffort(running).then(() => bestEffort(worker.close(true))) }
  }
