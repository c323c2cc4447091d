import { Job, type JobJson, Queue, type QueueOptions, RATE_LIMIT_ERROR, type RedisQueueBackend, Worker } from "bullmq"

class TextJob extends Job {
  override asJSON(): JobJson {
    return { ...super.asJSON(), data: this.data }
  }
}

class TextQueue extends Queue {
  protected override get Job(): typeof Job {
    return TextJob as typeof Job
  }
}

/**
 * A Queue on the connection of `owner`, which adds no listener and needs no closing. Its jobs' data is JSON text
 * already: parsing it for BullMQ to write again would round large integers.
 */
export const siblingQueue = (owner: Queue, name: string, options: QueueOptions): Queue =>
  new TextQueue(name, options, () => owner.getBackend().forQueue(name) as RedisQueueBackend)

/** A Worker that keeps each job's JSON text, in which BullMQ has rounded no integer. */
export class TextKeepingWorker extends Worker<unknown> {
  readonly texts: WeakMap<Job, string> = new WeakMap()

  protected override createJob(stored: JobJson, id: string): Job<unknown> {
    const job = super.createJob(stored, id)
    this.texts.set(job, stored.data)
    return job
  }
}

/** Makes the Worker retry a job whose processor is about to throw. It reads these options here, and stores neither. */
export const allowRetry = (job: Job, delay: number): void => {
  job.opts.attempts ||= job.attemptsMade + 2
  job.opts.backoff ??= { type: "fixed", delay }
}

const moves = new Set(["DelayedError", "WaitingError", "WaitingChildrenError"])

/** What an error tells a Worker. BullMQ also goes by name and message, so one from another installed copy counts. */
export const readSignal = (
  error: unknown
): { readonly _tag: "Moved" | "GiveUp"; readonly error: Error } | undefined => {
  if (!(error instanceof Error)) return undefined
  if (moves.has(error.name) || error.message === RATE_LIMIT_ERROR) return { _tag: "Moved", error }
  return error.name === "UnrecoverableError" ? { _tag: "GiveUp", error } : undefined
}
