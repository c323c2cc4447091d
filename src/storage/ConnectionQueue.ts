import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import type { Claim, Failed } from "./Backend.js"
import { Pending } from "./Deadlines.js"
import { failed } from "./failure.js"
import type { Holds } from "./Holds.js"
import type { Reserved, Session } from "./Transactions.js"

// A pool cannot take a request back, so this is the most that claims which gave up can leave in its queue.
const maxRequests = 64

/** A transaction that is yet to open. */
export class Opening extends Pending<Session> {
  readonly ticket: number
  readonly claims: ReadonlyArray<Claim>
  readonly undoable: boolean
  /** Set once it has a connection. */
  heardAt: number | undefined = undefined

  constructor(askedAt: number, ticket: number, claims: ReadonlyArray<Claim>, undoable: boolean) {
    super(askedAt)
    this.ticket = ticket
    this.claims = claims
    this.undoable = undoable
  }
}

/**
 * Claims wait here for a connection, rather than in the pool, so that they can leave. A connection goes to whichever
 * claim is oldest when it arrives, or straight back.
 */
export class ConnectionQueue {
  readonly #holds: Holds
  readonly #reserve: Effect.Effect<Reserved, unknown>
  readonly #waiting = new Set<Opening>()
  #tickets = 0
  #servedAt = -Infinity
  #requests = 0
  /** Requests yet to be made. Each claim adds its own, since one under way may be a connection attempt that hangs. */
  #owed = 0
  #asking = false

  constructor(holds: Holds, reserve: Effect.Effect<Reserved, unknown>) {
    this.#holds = holds
    this.#reserve = reserve
  }

  /** Opens a transaction when a connection is free. Whoever stops waiting for it must `leave`. */
  join(claims: ReadonlyArray<Claim>, undoable: boolean): Opening {
    const opening = new Opening(this.#holds.background.now(), ++this.#tickets, claims, undoable)
    // Waiting behind other handlers for a connection is not silence, so the deadline starts over while the queue moves.
    opening.progress = () =>
      opening.heardAt === undefined
        ? { at: this.#servedAt, awaited: "free connection in the pool" }
        : { at: opening.heardAt, awaited: "answer" }
    this.#holds.deadlines.watch(opening)
    this.#waiting.add(opening)
    this.#owed++
    this.#askPool()
    return opening
  }

  leave(opening: Opening): void {
    if (this.#waiting.delete(opening)) this.#answer(opening, failed("the caller gave up"))
  }

  #askPool(): void {
    // A closed pool refuses at once, which would recurse as deep as the queue is long.
    if (this.#asking) return
    this.#asking = true
    while ((this.#owed = Math.min(this.#owed, this.#waiting.size)) > 0 && this.#requests < maxRequests) this.#request()
    this.#asking = false
  }

  #request(): void {
    this.#owed--
    this.#requests++
    const lastTicket = this.#tickets
    this.#holds.background.fork(
      Effect.matchCauseEffect(this.#reserve, {
        onFailure: (cause) => Effect.sync(() => this.#refuse(cause, lastTicket)),
        onSuccess: (reserved) => this.#serve(reserved)
      })
    )
  }

  /** A request has ended, and goes to `opening` if there is one. */
  #settle(opening: Opening | undefined): void {
    this.#requests--
    if (opening !== undefined) this.#waiting.delete(opening)
    this.#askPool()
  }

  #oldest(): Opening | undefined {
    return this.#waiting.values().next().value
  }

  #serve(reserved: Reserved): Effect.Effect<void> {
    const opening = this.#oldest()
    this.#settle(opening)
    if (opening === undefined) return reserved.giveBack
    const heard = (): number => (opening.heardAt = this.#holds.background.now())
    this.#servedAt = heard()
    return Effect.matchCause(reserved.begin(opening.claims, opening.undoable, heard), {
      onFailure: (cause) => this.#answer(opening, failed(Cause.squash(cause))),
      onSuccess: (session) => this.#answer(opening, session)
    })
  }

  #refuse(cause: Cause.Cause<unknown>, lastTicket: number): void {
    const opening = this.#oldest()
    if (opening !== undefined && opening.ticket <= lastTicket) {
      this.#settle(opening)
      return this.#answer(opening, failed(Cause.squash(cause)))
    }
    // The request is older than any claim here, which is owed a try of its own.
    this.#owed++
    this.#settle(undefined)
  }

  #answer(opening: Opening, answer: Session | Failed): void {
    this.#holds.deadlines.answer(opening, answer, this.#holds.background.now())
  }
}
