import * as Cause from "effect/Cause"
import * as Exit from "effect/Exit"
import type { Backend, Operation, Reply } from "./Backend.js"
import { Alarm, type Background } from "./Background.js"
import { type Deadlines, Pending } from "./Deadlines.js"
import { failed, layerClosed } from "./failure.js"
import { Promised } from "./Promised.js"

/** An operation on its way to storage. */
export class Request extends Pending<Reply> {
  /** False while it is only queued: then it cannot have taken effect. */
  sent = false
  readonly operation: Operation

  constructor(operation: Operation, askedAt: number) {
    super(askedAt)
    this.operation = operation
  }
}

interface Lane {
  queue: Array<Request>
  /** How many at the front have left. `shift` would be quadratic on a long queue. */
  taken: number
  /** Not a Set: V8 chains a churning Set's old tables, which carries every finished call into the old heap. */
  underWay: Array<ReadonlyArray<Request>>
}

// Small queues leave in several batches of this size, so that the store works on one while this process reads another.
const preferredSize = 32
// Outcomes make a batch large; past this many characters it would hold up the small operations behind it.
const maxOutcomeText = 1 << 20
const lockedPause = 5

const answered = (replies: ReturnType<Backend["execute"]>): replies is ReadonlyArray<Reply> => Array.isArray(replies)

/** Sends a lone operation at once, and gathers those that arrive while storage is busy into batches. */
export class Batcher {
  readonly #backend: Backend
  readonly #background: Background
  readonly #deadlines: Deadlines
  readonly #size: number
  readonly #concurrency: number
  readonly #laneOf: ((key: string) => string) | undefined
  readonly #onlyLane: Lane = { queue: [], taken: 0, underWay: [] }
  readonly #lanes = new Map([["", this.#onlyLane]])
  readonly #lockedAlarm: Alarm
  #locked: Array<Request> = []
  #gathering = false
  /** Stands for the time of each operation in this tick: reading the clock is a fair share of a call. */
  #gatheringSince = 0
  #closed = false

  constructor(backend: Backend, background: Background, deadlines: Deadlines) {
    this.#backend = backend
    this.#background = background
    this.#deadlines = deadlines
    this.#size = backend.batching?.size ?? 256
    this.#concurrency = backend.batching?.concurrency ?? 4
    this.#laneOf = backend.batching?.lane
    this.#lockedAlarm = new Alarm(background, () => {
      for (const request of this.#locked) this.#lane(request.operation.key).queue.push(request)
      this.#locked = []
      this.#gather()
      return Infinity
    })
    deadlines.onTimeout = () => this.#dropAbandoned()
  }

  /** The reply, if storage gave it on the spot; else the request to listen to. */
  send(operation: Operation): Reply | Request {
    if (this.#closed) return failed(layerClosed)
    const lane = this.#lane(operation.key)
    const alone = !this.#gathering && lane.underWay.length === 0
    const replies = alone ? this.#execute([operation]) : undefined
    if (replies !== undefined && answered(replies) && replies[0] !== undefined && replies[0]._tag !== "Locked") {
      return replies[0]
    }
    const request = new Request(operation, this.#gathering ? this.#gatheringSince : this.#background.now())
    this.#deadlines.watch(request)
    if (replies === undefined) {
      lane.queue.push(request)
      this.#gather()
    } else this.#follow(lane, [request], replies)
    return request
  }

  close(): void {
    this.#closed = true
    this.#lockedAlarm.cancel()
  }

  #lane(key: string): Lane {
    if (this.#laneOf === undefined) return this.#onlyLane
    const name = this.#laneOf(key)
    let lane = this.#lanes.get(name)
    if (lane === undefined) this.#lanes.set(name, (lane = { queue: [], taken: 0, underWay: [] }))
    return lane
  }

  // A tick, not a timer: it comes as soon as the fibers that are ready to run have had their turn.
  #gather(): void {
    if (this.#gathering) return
    this.#gathering = true
    this.#gatheringSince = this.#background.now()
    process.nextTick(this.#flush)
  }

  readonly #flush = (): void => {
    this.#gathering = false
    for (const lane of this.#lanes.values()) {
      const size = Math.min(
        this.#size,
        Math.max(preferredSize, Math.ceil((lane.queue.length - lane.taken) / this.#concurrency))
      )
      while (lane.queue.length > 0 && lane.underWay.length < this.#concurrency) {
        const batch = takeBatch(lane, size)
        if (batch.length > 0) this.#follow(lane, batch, this.#execute(batch.map((request) => request.operation)))
      }
    }
  }

  #execute(operations: ReadonlyArray<Operation>): ReturnType<Backend["execute"]> {
    try {
      return this.#backend.execute(operations)
    } catch (cause) {
      return operations.map(() => failed(cause))
    }
  }

  #follow(lane: Lane, batch: ReadonlyArray<Request>, replies: ReturnType<Backend["execute"]>): void {
    for (const request of batch) request.sent = true
    lane.underWay.push(batch)
    const onExit = (exit: Exit.Exit<ReadonlyArray<Reply>, unknown>): void => {
      lane.underWay = lane.underWay.filter((other) => other !== batch)
      // The callers are about to send their next operations, which should leave together.
      if (batch.length > 1 || lane.queue.length > 0) this.#gather()
      this.#deliver(batch, exit)
    }
    if (answered(replies)) onExit(Exit.succeed(replies))
    else if (replies instanceof Promised) {
      replies.start().then(
        (value: ReadonlyArray<Reply>) => onExit(Exit.succeed(value)),
        (cause: unknown) => onExit(Exit.fail(cause))
      )
    } else this.#background.fork(replies).addObserver(onExit)
  }

  #deliver(batch: ReadonlyArray<Request>, exit: Exit.Exit<ReadonlyArray<Reply>, unknown>): void {
    const now = this.#background.now()
    const replies = Exit.isSuccess(exit) && exit.value?.length === batch.length ? exit.value : undefined
    const cause = Exit.isFailure(exit) ? Cause.squash(exit.cause) : "the backend must give one reply for each operation"
    for (let index = 0; index < batch.length; index++) {
      const request = batch[index]!
      const reply = replies?.[index] ?? failed(cause)
      // To a claim, a lock means "in flight". A confirm or release has to get through.
      if (reply._tag === "Locked" && request.operation._tag !== "Claim" && request.answer === undefined) {
        this.#locked.push(request)
        this.#lockedAlarm.set(now + lockedPause, now)
      } else this.#deadlines.answer(request, reply, now)
    }
  }

  // A batch that nobody waits for any more gives up its place, so that one dead connection cannot stop the rest.
  #dropAbandoned(): void {
    for (const lane of this.#lanes.values()) {
      lane.queue = lane.queue.slice(lane.taken).filter((request) => request.answer === undefined)
      lane.taken = 0
      lane.underWay = lane.underWay.filter((batch) => batch.some((request) => request.answer === undefined))
      if (lane.queue.length > 0) this.#gather()
    }
  }
}

const takeBatch = (lane: Lane, size: number): Array<Request> => {
  const batch: Array<Request> = []
  let outcomeText = 0
  while (batch.length < size && outcomeText < maxOutcomeText && lane.taken < lane.queue.length) {
    const request = lane.queue[lane.taken++]!
    if (request.answer !== undefined) continue
    if (request.operation._tag === "Confirm") outcomeText += request.operation.outcome.length
    batch.push(request)
  }
  if (lane.taken * 2 >= lane.queue.length) {
    lane.queue = lane.queue.slice(lane.taken)
    lane.taken = 0
  }
  return batch
}
