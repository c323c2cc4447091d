import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Scope from "effect/Scope"
import { type Claim, type Failed, Reply } from "../core/Backend.js"
import type { StorageError } from "../core/Errors.js"
import { layerClosed, storageError } from "../core/failure.js"
import { type Found, heldUnseen, type OpenTransaction, type Wanted } from "../core/Lease.js"
import type { Session, TransactionalBackend } from "../core/Transactions.js"
import { type Attempt, awaitClaim, type Claimed, measured } from "./Attempt.js"
import { ConnectionQueue } from "./ConnectionQueue.js"
import type { Engine } from "./Engine.js"
import { ActiveLease } from "./Leases.js"
import { newOwner } from "./owner.js"
import { Replays } from "./Replays.js"

/** Claims in a new transaction: one key, a batch's, or none. A duplicate's transaction ends at once, or never begins. */
export const makeTransactionalClaim = (
  engine: Engine,
  { readOf, reserve }: TransactionalBackend
): Effect.Effect<(attempt: Attempt) => Claimed, never, Scope.Scope> =>
  Effect.gen(function* () {
    const queue = new ConnectionQueue(engine, reserve, readOf(""))
    const replays = new Replays(engine, readOf)
    yield* Effect.addFinalizer(() => Effect.sync(() => replays.close()))
    return (attempt) => {
      const { batch = [], fingerprint, key } = attempt.request
      if (key === undefined) return begin(attempt, queue, batch)
      const mark = (): Claimed =>
        Effect.flatMap(begin(attempt, queue, [{ key, fingerprint }]), (lease): Claimed => {
          const [found] = lease.transaction.inTheWay
          replays.note(found?._tag === "Processed")
          return found === undefined ? Exit.succeed(lease) : Effect.as(lease.release, found)
        })
      if (!replays.areLikely) return mark()
      return Effect.flatMap(replays.find(attempt, key), (found) => (found === undefined ? mark() : Exit.succeed(found)))
    }
  })

/** Opens a transaction and claims in it whichever keys are free. */
const begin = (
  attempt: Attempt,
  queue: ConnectionQueue,
  wanted: ReadonlyArray<Wanted>
): Effect.Effect<TransactionLease, StorageError> => {
  const { engine, request } = attempt
  const { deadlines, holder, leases } = engine
  const fail = (cause: unknown): Exit.Exit<never, StorageError> =>
    Exit.fail(storageError("claim", wanted[0]?.key ?? "", cause))
  if (leases.refuses(request)) return fail(layerClosed)
  const owner = newOwner()
  const ttl = request.limits.claimTtl
  const claims = wanted.map(({ fingerprint, key }): Claim => ({ _tag: "Claim", key, owner, holder, fingerprint, ttl }))
  const pending = queue.join(claims, request.transaction!.isUndoable)
  const undo = (session: Session | Failed): void => {
    if (session._tag === "Session") deadlines.run(Effect.as(session.rollback, Reply.accepted))
  }
  return awaitClaim(attempt, pending, undo, (session) => {
    measured(request, session, pending.latency)
    if (leases.refuses(request)) {
      undo(session)
      return fail(layerClosed)
    }
    if (session._tag === "Failed") return fail(session.cause)
    return Exit.succeed(new TransactionLease(attempt, queue, wanted, session))
  })
}

const toFound = (reply: Reply): Found | undefined => {
  if (reply._tag === "Accepted") return undefined
  return reply._tag === "Held" || reply._tag === "Processed" || reply._tag === "Unreadable" ? reply : heldUnseen
}

/** Claims that last as long as their transaction, so they need no renewal. */
class TransactionLease extends ActiveLease {
  readonly transaction: OpenTransaction
  readonly #keys: ReadonlyArray<string>
  readonly #engine: Engine

  constructor(
    { engine, request }: Attempt,
    private readonly queue: ConnectionQueue,
    wanted: ReadonlyArray<Wanted>,
    private readonly session: Session
  ) {
    super(engine.leases, request, engine.background.now())
    const { isAborted, isIn, provide, replies } = session
    const inTheWay = replies.map(toFound)
    this.transaction = { provide, isIn, inTheWay, isAborted }
    this.#keys = wanted.filter((_, index) => inTheWay[index] === undefined).map(({ key }) => key)
    this.#engine = engine
    queue.open++
    const { key } = request
    if (key !== undefined && this.#keys.length > 0 && this.leases.get(key) === undefined) this.slot = key
    this.leases.add(this)
  }

  protected override sendConfirm(outcome: () => string, isFinalError: boolean): Effect.Effect<void, StorageError> {
    const ending = { outcome: outcome(), retention: this.request.limits.retention, undoWrites: isFinalError }
    return this.#finish(this.session.commit(this.#keys, ending), (reply) => {
      for (const key of this.#keys) this.#engine.waiters.wakeAll(key)
      return reply._tag === "Failed" ? Exit.fail(storageError("commit", this.#keys[0] ?? "", reply.cause)) : Exit.void
    })
  }

  protected override sendRelease(): Effect.Effect<void> {
    return this.#finish(this.session.rollback, () => {
      for (const key of this.#keys) this.#engine.waiters.wakeOne(key)
      return Exit.void
    })
  }

  #finish<E>(
    statement: Effect.Effect<void, unknown>,
    onReply: (reply: Reply) => Exit.Exit<void, E>
  ): Effect.Effect<void, E> {
    const pending = this.#engine.deadlines.run(Effect.as(statement, Reply.accepted))
    return pending.await((reply) => {
      measured(this.request, reply, pending.latency)
      this.leases.remove(this)
      this.queue.open--
      return onReply(reply)
    })
  }
}
