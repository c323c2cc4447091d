import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { StorageError } from "../core/Errors.js"
import { awaitClaim } from "./awaitClaim.js"
import { type Claim, type Failed, Reply } from "../core/Backend.js"
import type { ConnectionQueue } from "./ConnectionQueue.js"
import { layerClosed, storageError } from "../core/failure.js"
import { type Claimant, type Found, heldUnseen, Hold, measured } from "./Leases.js"
import { newOwner } from "./owner.js"
import type { Session, Transactions } from "../sql/Transactions.js"

/** A key to claim, with its fingerprint. */
export type Wanted = Pick<Claim, "key" | "fingerprint">

/** Claims one key, or none for a keyless call, in a new transaction. A duplicate's ends at once, or never begins. */
export const claimInTransaction = (
  transactions: Transactions,
  claimant: Claimant,
  undoable: boolean
): Effect.Effect<Hold | Found, StorageError> => {
  const { fingerprint, key } = claimant
  if (key === undefined) return begin(transactions, claimant, [], undoable)
  const { holds, replays } = transactions
  const local = holds.get(key)
  if (local !== undefined) return Exit.succeed(local.found())
  const mark = (): Effect.Effect<Hold | Found, StorageError> =>
    Effect.flatMap(begin(transactions, claimant, [{ key, fingerprint }], undoable), (hold) => {
      const found = hold.inTheWay[0]
      replays.note(found?._tag === "Processed")
      return found === undefined ? Exit.succeed<Hold | Found>(hold) : Effect.as(hold.release(), found)
    })
  if (!replays.areLikely || holds.refuses(claimant)) return mark()
  return Effect.flatMap(replays.find(claimant, key), (found) => (found === undefined ? mark() : Exit.succeed(found)))
}

/** Opens a transaction and claims in it whichever keys are free. */
export const begin = (
  transactions: Transactions,
  claimant: Claimant,
  wanted: ReadonlyArray<Wanted>,
  undoable: boolean
): Effect.Effect<TransactionHold, StorageError> => {
  const { holds, queue } = transactions
  const firstKey = wanted[0]?.key ?? ""
  if (holds.refuses(claimant)) return Exit.fail(storageError("claim", firstKey, layerClosed))
  const owner = newOwner()
  const ttl = claimant.limits.claimTtl
  const claims = wanted.map(({ fingerprint, key }): Claim => ({
    _tag: "Claim",
    key,
    owner,
    holder: holds.holder,
    fingerprint,
    ttl
  }))
  const pending = queue.join(claims, undoable)
  const undo = (session: Session | Failed): void => {
    if (session._tag === "Session") holds.deadlines.start(Effect.as(session.rollback, Reply.accepted))
  }
  return awaitClaim(holds, claimant, pending, undo, (session) => {
    measured(claimant, session, pending.latency)
    if (holds.refuses(claimant)) {
      undo(session)
      return Exit.fail(storageError("claim", firstKey, layerClosed))
    }
    if (session._tag === "Session") return Exit.succeed(new TransactionHold(transactions, claimant, claims, session))
    return Exit.fail(storageError("claim", firstKey, session.cause))
  })
}

const inTheWay = (reply: Reply): Found | undefined => {
  if (reply._tag === "Accepted") return undefined
  return reply._tag === "Held" || reply._tag === "Processed" || reply._tag === "Unreadable" ? reply : heldUnseen
}

/** Claims that last as long as their transaction, so they need no renewal. */
export class TransactionHold extends Hold {
  /** For each wanted key, what kept it from being claimed. */
  readonly inTheWay: ReadonlyArray<Found | undefined>
  readonly #claims: ReadonlyArray<Claim>
  readonly #session: Session
  readonly #queue: ConnectionQueue

  constructor({ holds, queue }: Transactions, claimant: Claimant, claims: ReadonlyArray<Claim>, session: Session) {
    super(holds, claimant, holds.background.now())
    this.inTheWay = session.replies.map(inTheWay)
    this.#claims = claims.filter((_, index) => this.inTheWay[index] === undefined)
    this.#session = session
    this.#queue = queue
    queue.open++
    const { key } = claimant
    if (key !== undefined && this.#claims.length > 0 && holds.get(key) === undefined) this.slot = key
    holds.add(this)
  }

  get aborted(): boolean {
    return this.#session.aborted
  }

  override get isKeyless(): boolean {
    return this.#claims.length === 0
  }

  override covers(key: string): boolean {
    return this.#claims.some((claim) => claim.key === key)
  }

  override provide(context: Context.Context<never>): Context.Context<never> {
    return this.#session.provide(context)
  }

  override isProvided(context: Context.Context<never>): boolean {
    return this.#session.isIn(context)
  }

  override confirm(toOutcome: () => string, isFinalError: boolean): Effect.Effect<void, StorageError> {
    const { retention } = this.claimant.limits
    const keys = this.#claims.map((claim) => claim.key)
    const commit = this.#session.commit(keys, { outcome: toOutcome(), retention, undoWrites: isFinalError })
    return Effect.flatMap(this.#end(commit), (reply) => {
      for (const { key } of this.#claims) this.holds.waiters.wakeAll(key)
      if (reply._tag !== "Failed") return Exit.void
      return Exit.fail(storageError("commit", this.#claims[0]?.key ?? "", reply.cause))
    })
  }

  override release(): Effect.Effect<void> {
    return Effect.map(this.#end(this.#session.rollback), () => {
      for (const { key } of this.#claims) this.holds.waiters.wakeOne(key)
    })
  }

  #end(statement: Effect.Effect<void, unknown>): Effect.Effect<Reply> {
    this.running = false
    const pending = this.holds.deadlines.start(Effect.as(statement, Reply.accepted))
    return Effect.map(pending.await(), (reply) => {
      measured(this.claimant, reply, pending.latency)
      this.holds.remove(this)
      this.#queue.open--
      return reply
    })
  }
}
