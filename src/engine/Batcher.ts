import * as Cause from "effect/Cause"
import * as Exit from "effect/Exit"
import { isPromised } from "../compat/Promised.js"
import { type Backend, type Confirm, maxReplyBytes, type Operation, type Reply } from "../core/Backend.js"
import { failed, layerClosed } from "../core/failure.js"
import { Alarm, type Background } from "./Background.js"
import { type Deadlines, Pending } from "./Deadlines.js"
import { Line } from "./Line.js"

/** A reply that is final: the batcher itself sends a postponed operation again. */
export type Answer = Exclude<Reply, { readonly _tag: "Postponed" }>

/** Which operations leave first: those that keep or free a claim, then finished work, and new claims last. */
export const Priority = { upkeep: 0, confirm: 1, claim: 2 } as const
type Priority = (typeof Priority)[keyof typeof Priority]

/** An operation on its way to storage. */
export class Dispatch extends Pending<Answer> {
  readonly _tag = "Dispatch"
  /** Unset while it is only queued: then it cannot have taken effect. */
  sentAt: number | undefined = undefined
  #operation: Operation | (() => Operation)

  constructor(
    operation: Operation | (() => Operation),
    readonly priority: Priority,
    askedAt: number
  ) {
    super(askedAt)
    this.#operation = operation
  }

  get operation(): Operation {
    return typeof this.#operation === "function" ? (this.#operation = this.#operation()) : this.#operation
  }
}

interface Lane {
  /** One for each priority. */
  readonly lines: ReadonlyArray<Line<Answer, Dispatch>>
  /** Not a Set: V8 chains a churning Set's old tables, which carries every finished call into the old heap. */
  underWay: Array<ReadonlyArray<Dispatch>>
  /** How many claims a batch may hold. It is low while claims are answered with large results. */
  maxClaims: number
  /** The length of the outcomes that have joined the line since it was last empty. */
  queuedText: number
}

// Small queues leave in several batches of this size, so that the store works on one while this process reads another.
const preferredSize = 32
// Outcomes make a batch large; past this many characters it would hold up the small operations behind it.
const maxOutcomeText = 1 << 20
const maxQueuedText = 16 << 20
const lockedPause = 5

const answered = (replies: ReturnType<Backend["execute"]>): replies is ReadonlyArray<Reply> => Array.isArray(replies)
const queued = ({ lines }: Lane): number => lines[0]!.length + lines[1]!.length + lines[2]!.length

/** Sends a lone operation at once, and gathers those that arrive while storage is busy into batches. */
export class Batcher {
  readonly concurrency: number
  /** How many confirms and releases storage has answered. */
  settlements = 0
  readonly #size: number
  readonly #laneOf: ((key: string) => string) | undefined
  readonly #lanes = new Map<string, Lane>()
  readonly #onlyLane: Lane | undefined
  readonly #lockedAlarm: Alarm
  #locked: Array<Dispatch> = []
  #gathering = false
  /** Stands for the time of each operation in this tick: reading the clock is a fair share of a call. */
  #gatheringSince = 0
  #closed = false

  constructor(
    private readonly backend: Backend,
    private readonly background: Background,
    private readonly deadlines: Deadlines
  ) {
    this.#size = backend.batching?.size ?? 256
    this.concurrency = backend.batching?.concurrency ?? 4
    this.#laneOf = backend.batching?.lane
    this.#onlyLane = this.#laneOf === undefined ? this.#newLane("") : undefined
    this.#lockedAlarm = new Alarm(background, (now) => {
      for (const dispatch of this.#locked.splice(0)) this.#enqueue(this.#lane(dispatch.operation.key), dispatch, now)
      return Infinity
    })
    deadlines.onCheck = () => this.#dropAbandoned()
  }

  /**
   * The reply, if storage gave it on the spot; else the dispatch to listen to. Behind a backlog of results, a confirm
   * that is given as a function is made only when it leaves, so that the backlog holds no second copy of each.
   */
  send(key: string, operation: Operation | (() => Operation), priority: Priority): Answer | Dispatch {
    if (this.#closed) return failed(layerClosed)
    const lane = this.#lane(key)
    if (this.#gathering || lane.underWay.length > 0) {
      const now = this.#gathering ? this.#gatheringSince : this.background.now()
      const dispatch = new Dispatch(operation, priority, now)
      if (priority === Priority.confirm) {
        if (lane.lines[priority]!.length === 0) lane.queuedText = 0
        if (lane.queuedText < maxQueuedText) lane.queuedText += (dispatch.operation as Confirm).outcome.length
      }
      return this.#enqueue(lane, dispatch, now)
    }
    const made = typeof operation === "function" ? operation() : operation
    const replies = this.#execute([made])
    const reply = answered(replies) ? replies[0] : undefined
    if (reply !== undefined && reply._tag !== "Locked" && reply._tag !== "Postponed") return reply
    const dispatch = new Dispatch(made, priority, this.background.now())
    dispatch.sentAt = dispatch.askedAt
    this.deadlines.watch(dispatch, dispatch.askedAt)
    this.#follow(lane, [dispatch], replies)
    return dispatch
  }

  close(): void {
    this.#closed = true
    this.#lockedAlarm.cancel()
  }

  #lane(key: string): Lane {
    if (this.#onlyLane !== undefined) return this.#onlyLane
    const name = this.#laneOf!(key)
    return this.#lanes.get(name) ?? this.#newLane(name)
  }

  #newLane(name: string): Lane {
    const lines = Object.keys(Priority).map(() => new Line<Answer, Dispatch>(this.deadlines))
    const lane = { lines, underWay: [], maxClaims: this.#size, queuedText: 0 }
    this.#lanes.set(name, lane)
    return lane
  }

  #enqueue(lane: Lane, dispatch: Dispatch, now: number): Dispatch {
    lane.lines[dispatch.priority]!.join(dispatch, now)
    this.#gather(now)
    return dispatch
  }

  // A tick, not a timer: it comes as soon as the fibers that are ready to run have had their turn.
  #gather(now: number): void {
    if (this.#gathering) return
    this.#gathering = true
    this.#gatheringSince = now
    process.nextTick(this.#flush)
  }

  readonly #flush = (): void => {
    this.#gathering = false
    for (const lane of this.#lanes.values()) {
      const size = Math.min(this.#size, Math.max(preferredSize, Math.ceil(queued(lane) / this.concurrency)))
      while (queued(lane) > 0 && lane.underWay.length < this.concurrency) {
        const batch = takeBatch(lane, size, this.background.now())
        if (batch.length > 0) this.#follow(lane, batch, this.#execute(batch.map((dispatch) => dispatch.operation)))
      }
    }
  }

  #execute(operations: ReadonlyArray<Operation>): ReturnType<Backend["execute"]> {
    try {
      return this.backend.execute(operations)
    } catch (cause) {
      return operations.map(() => failed(cause))
    }
  }

  #follow(lane: Lane, batch: ReadonlyArray<Dispatch>, replies: ReturnType<Backend["execute"]>): void {
    lane.underWay.push(batch)
    const onExit = (exit: Exit.Exit<ReadonlyArray<Reply>, unknown>): void => this.#deliver(lane, batch, exit)
    if (answered(replies)) onExit(Exit.succeed(replies))
    else if (isPromised(replies)) {
      replies.startPromise().then(
        (value) => onExit(Exit.succeed(value)),
        (cause: unknown) => onExit(Exit.fail(cause))
      )
    } else this.background.fork(replies).addObserver(onExit)
  }

  #deliver(lane: Lane, batch: ReadonlyArray<Dispatch>, exit: Exit.Exit<ReadonlyArray<Reply>, unknown>): void {
    const now = this.background.now()
    lane.underWay = lane.underWay.filter((other) => other !== batch)
    // The callers are about to send their next operations, which should leave together.
    if (batch.length > 1 || queued(lane) > 0) this.#gather(now)
    const replies = Exit.isSuccess(exit) && exit.value?.length === batch.length ? exit.value : undefined
    const cause = Exit.isFailure(exit) ? Cause.squash(exit.cause) : "the backend must give one reply for each operation"
    let isHeard = false
    let results = 0
    let resultText = 0
    for (let index = 0; index < batch.length; index++) {
      const dispatch = batch[index]!
      const reply = replies?.[index] ?? failed(cause)
      isHeard ||= reply._tag !== "Failed"
      if (reply._tag === "Processed") {
        results++
        resultText += reply.outcome.length
      }
      if (reply._tag === "Postponed") {
        if (dispatch.answer !== undefined) continue
        this.deadlines.unwatch(dispatch)
        this.#enqueue(lane, dispatch, now)
      } else if (reply._tag === "Locked" && dispatch.operation._tag !== "Claim" && dispatch.answer === undefined) {
        // To a claim, a lock means "in flight". A confirm or release has to get through.
        this.#locked.push(dispatch)
        this.#lockedAlarm.set(now + lockedPause, now)
      } else {
        if (reply._tag !== "Failed" && dispatch.operation._tag !== "Claim") this.settlements++
        this.deadlines.answer(dispatch, reply, now)
      }
    }
    if (isHeard) for (const line of lane.lines) line.heard(now)
    if (resultText > maxReplyBytes) lane.maxClaims = Math.ceil((results * maxReplyBytes) / resultText)
    else if (resultText < maxReplyBytes / 2) lane.maxClaims = Math.min(this.#size, 2 * lane.maxClaims)
  }

  // A batch that nobody waits for any more gives up its place, so that one dead connection cannot stop the rest.
  #dropAbandoned(): void {
    for (const lane of this.#lanes.values()) {
      lane.underWay = lane.underWay.filter((batch) => batch.some((dispatch) => dispatch.answer === undefined))
      if (queued(lane) > 0) this.#gather(this.background.now())
    }
  }
}

const takeBatch = (lane: Lane, size: number, now: number): Array<Dispatch> => {
  const batch: Array<Dispatch> = []
  let outcomeText = 0
  for (let priority = 0; priority < lane.lines.length; priority++) {
    const line = lane.lines[priority]!
    const most = priority === Priority.claim ? Math.min(size, batch.length + lane.maxClaims) : size
    while (batch.length < most && outcomeText < maxOutcomeText) {
      const dispatch = line.take(now)
      if (dispatch === undefined) break
      const { operation } = dispatch
      if (operation._tag === "Confirm") outcomeText += operation.outcome.length
      dispatch.sentAt = now
      batch.push(dispatch)
    }
  }
  return batch
}
