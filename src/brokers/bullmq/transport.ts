import { DelayedError, type Job, UnrecoverableError, type WorkerOptions } from "bullmq"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { once } from "node:events"
import { allowRetry, readSignal, TextKeepingWorker } from "../../compat/bullmq.js"
import { mayRound } from "../consumer/integers.js"
import type { Delivery, Intake, QueueCall, Transport } from "../consumer/Transport.js"
import { bestEffort, inTime } from "../shared/patience.js"
import { envelopeMark, idWithin } from "../shared/publisher.js"

/** The return value of a job that a consumer completed. */
export interface JobResult {
  /** The stored key; none for a keyless job. */
  readonly key?: string | undefined
  /** True if the key was processed already, and the handler did not run. */
  readonly skipped: boolean
}

// BullMQ also counts a stall against the jobs that only ran beside one that kills its worker. So this limit is only for
// a job that keeps losing its lock.
const maxStalledCount = 1000
const lastLoggedWait = 1024

// BullMQ's own telemetry keeps the propagated headers as JSON.
const traceparentOf = (job: Job): string | undefined =>
  /"traceparent":"([^"]*)"/.exec(job.opts.telemetry?.metadata ?? "")?.[1]

const identify = (job: Job): Pick<Delivery, "id" | "former" | "redelivery"> => {
  const stamped = `${job.id}@${job.timestamp}`
  const isInteger = /^[1-9]\d*$/.test(job.id!)
  // BullMQ's own ids come again: its count restarts when a queue is obliterated, and a scheduler names each job after
  // its time slot. A producer's id can be an integer too, if it is a long one.
  const isBullMqs = job.repeatJobKey !== undefined || (isInteger && job.opts.jobId !== job.id)
  const [id, formerId] = [isBullMqs ? stamped : job.id!, isInteger ? stamped : job.id!]
  return {
    id,
    former: formerId !== id && job.attemptsStarted > 1 ? { id: formerId, sentAt: job.timestamp } : undefined,
    redelivery: job.stalledCounter > 0 ? { lost: job.stalledCounter, identity: stamped } : undefined
  }
}

/** Logs waits 1, 2, 4 and so on. Trimming the log instead would drop the handler's own lines. */
const logWait = (job: Job, reason: string, warn: Intake["warn"]): void => {
  const wait = job.attemptsStarted - job.attemptsMade
  if (wait > lastLoggedWait || !Number.isInteger(Math.log2(wait))) return
  job
    .log(`Delayed without using an attempt (wait ${wait}). ${reason}`)
    .catch((error: unknown) => warn("A job's log could not be written", error))
}

export const makeTransport = (queue: string, options: WorkerOptions): Transport<Job<unknown>> => ({
  name: queue,
  // A job that waited in this process would keep one of the Worker's places.
  maxHold: Duration.zero,
  idWithin,
  // `Effect.tryPromise` makes BullMQ's error the `cause` of another.
  signalOf: (error) => readSignal(error) ?? (error instanceof Error ? readSignal(error.cause) : undefined),
  open: Effect.fnUntraced(function* ({ clearCrashes, concurrency, deliver, keyOf, warn }) {
    const source = `${options.prefix ?? "bull"}/${queue}`
    const onError = (error: unknown): void => warn("BullMQ reported an error", error)
    const onFailed = (job: Job | undefined, error: Error): void => {
      if (job !== undefined && error instanceof UnrecoverableError) clearCrashes(identify(job).redelivery)
    }

    // BullMQ settles a job by how this promise ends.
    const process = (job: Job<unknown>, token?: string): Promise<JobResult> =>
      new Promise<Parameters<Delivery["ack"]>[0]>((resolve, reject) => {
        const text = worker.texts.get(job)
        if (text === undefined) throw new Error("This version of BullMQ does not show a job's JSON text")
        let isFailed = false
        const delay = (millis: number): QueueCall => {
          // Should this fail, the job stalls and comes back, which uses no attempt either.
          job
            .moveToDelayed(Date.now() + millis, token)
            .catch((error: unknown) => warn("A job could not be delayed", error))
            .finally(() => reject(new DelayedError()))
          return Effect.void
        }
        deliver({
          body: mayRound(text) ? text : { value: job.data },
          raw: job,
          isEnvelope: job.name === envelopeMark,
          metadata: { source, topic: job.queueName, traceparent: traceparentOf(job) },
          progress: { failures: job.attemptsMade, wait: 0 },
          // A job whose producer set no `attempts` has 0.
          attempts: job.opts.attempts || undefined,
          ack: (processed) => (resolve(processed), Effect.void),
          onMoved: reject,
          deadLetter: (reason) => ((isFailed = true), reject(new UnrecoverableError(reason)), Effect.void),
          // If its failure does not reach Redis, the job stalls and comes back. So its crashes stay until `onFailed`.
          isLost: () => isFailed,
          handBack: () => delay(0),
          putBack: ({ failures, wait }, reason = "") => {
            if (failures === job.attemptsMade) return (logWait(job, reason, warn), delay(wait))
            allowRetry(job, wait)
            return Effect.sync(() => reject(new Error(reason)))
          },
          ...identify(job)
        })
      }).then(({ message, skipped }) => ({ key: keyOf(message), skipped }))

    const worker: TextKeepingWorker = yield* Effect.acquireRelease(
      Effect.try(() =>
        new TextKeepingWorker(queue, process, { maxStalledCount, ...options, concurrency, autorun: false })
          .on("error", onError)
          .on("failed", onFailed)
      ),
      (opened) => bestEffort(() => opened.close(true))
    )
    yield* inTime(Effect.tryPromise(() => once(worker, "ready")))
    const running = worker.run().catch(onError)
    yield* Effect.addFinalizer(() => bestEffort(() => running))

    // BullMQ's gentle close waits for Redis, for ever if it is down, and cannot be forced once it has begun.
    const stop = (): QueueCall =>
      Effect.sync(() => Promise.all([worker.pause(true), worker.getBackend().disconnectBlocking(false)]).catch(onError))
    return { receive: () => Effect.never, stop }
  })
})
