import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import type { Claim, Failed } from "../core/Backend.js"
import { failed } from "../core/failure.js"
import type { Reserved, Session } from "../core/Transactions.js"
import { Priority } from "./Batcher.js"
import { Pending } from "./Deadlines.js"
import type { Engine } from "./Engine.js"
import { Line } from "./Line.js"

// A pool cannot take a request back, so this is the most that claims which gave up can leave in its queue.
const maxRequests = 64

/** A transaction that is yet to open. */
export class Opening extends Pending<Session> {
  constructor(
    askedAt: number,
    readonly ticket: number,
    readonly claims: ReadonlyArray<Claim>,
    readonly isUndoable: boolean
  ) {
    super(askedAt)
  }
}

/**
 * Claims wait here for a connection, rather than in the pool, so that they can leave. A connection goes to whichever
 * claim is oldest when it arrives, or straight back.
 */
export class ConnectionQueue {
  /** How many of the pool's connections the guard's transactions hold. */
  open = 0
  readonly #waiting: Line<Session, Opening>
  #tickets = 0
  #requests = 0
  /** Requests yet to be made. Each claim adds its own, since one under way may be a connection attempt that hangs. */
  #owed = 0
  #asking = false
  #isProbing = false

  /** `probe` is any read, which shows whether the server answers. */
  constructor(
    private readonly engine: Engine,
    private readonly reserve: Effect.Effect<Reserved, unknown>,
    probe: Claim
  ) {
    this.#waiting = new Line(engine.deadlines, "free connection in the pool")
    this.#waiting.onQuiet = () => this.#probe(probe)
  }

  /** Opens a transaction when a connection is free. */
  join(claims: ReadonlyArray<Claim>, isUndoable: boolean): Opening {
    const opening = new Opening(this.engine.background.now(), ++this.#tickets, claims, isUndoable)
    this.#waiting.join(opening, opening.askedAt)
    this.#owed++
    this.#askPool()
    return opening
  }

  // Waiting behind slow handlers is not the store's silence, provided that the store answers.
  #probe(read: Claim): void {
    if (this.open === 0 || this.#isProbing) return
    const dispatch = this.engine.batcher.send(read.key, read, Priority.upkeep)
    if (dispatch._tag !== "Dispatch") return
    this.#isProbing = true
    dispatch.listen((reply) => {
      this.#isProbing = false
      if (reply._tag !== "Failed") this.#waiting.heard(this.engine.background.now())
    })
  }

  #askPool(): void {
    // A closed pool refuses at once, which would recurse as deep as the queue is long.
    if (this.#asking) return
    this.#asking = true
    while (this.#owed > 0 && !this.#waiting.isEmpty && this.#requests < maxRequests) this.#request()
    this.#owed = Math.min(this.#owed, this.#waiting.length)
    this.#asking = false
  }

  #request(): void {
    this.#owed--
    this.#requests++
    const lastTicket = this.#tickets
    this.engine.background.fork(
      Effect.matchCauseEffect(this.reserve, {
        onFailure: (cause) => Effect.sync(() => this.#refuse(cause, lastTicket)),
        onSuccess: (reserved) => this.#serve(reserved)
      })
    )
  }

  /** A request for a connection has ended, so another can be made. */
  #settle(): void {
    this.#requests--
    this.#askPool()
  }

  #serve(reserved: Reserved): Effect.Effect<void> {
    const { background, deadlines } = this.engine
    const now = background.now()
    this.#waiting.heard(now)
    const opening = this.#waiting.take(now)
    this.#settle()
    if (opening === undefined) return reserved.giveBack
    const heard = (): number => (opening.silentSince = deadlines.awake(background.now()))
    return Effect.matchCause(reserved.begin(opening.claims, opening.isUndoable, heard), {
      onFailure: (cause) => this.#answer(opening, failed(Cause.squash(cause))),
      onSuccess: (session) => this.#answer(opening, session)
    })
  }

  #refuse(cause: Cause.Cause<unknown>, lastTicket: number): void {
    const opening = this.#waiting.first()
    if (opening !== undefined && opening.ticket <= lastTicket) this.#answer(opening, failed(Cause.squash(cause)))
    // The request is older than any claim here, which is owed a try of its own.
    else this.#owed++
    this.#settle()
  }

  #answer(opening: Opening, answer: Session | Failed): void {
    this.engine.deadlines.answer(opening, answer, this.engine.background.now())
  }
}
