import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { Claim, Confirm } from "../core/Backend.js"
import { ClaimLost } from "../core/Errors.js"
import { describe, layerClosed, storageError } from "../core/failure.js"
import { type ClaimRequest, type Found, heldUnseen } from "../core/Lease.js"
import { type Attempt, awaitClaim, type Claimed, measured } from "./Attempt.js"
import { type Answer, type Dispatch, Priority } from "./Batcher.js"
import type { Engine } from "./Engine.js"
import { ActiveLease } from "./Leases.js"
import { newOwner } from "./owner.js"

// A claim survives two failed renewals in a row, and failures are retried sooner than that.
const renewalsPerTtl = 3
// In a long outage the oldest failed claims are the ones that may have landed. Any others lapse by themselves.
const maxPendingReleases = 10_000

/** Claims a key in storage. */
export const claimKey = (attempt: Attempt, key: string): Claimed => {
  const { fingerprint, limits } = attempt.request
  const { holder } = attempt.engine
  return sendClaim(attempt, { _tag: "Claim", key, owner: newOwner(), holder, fingerprint, ttl: limits.claimTtl }, true)
}

const sendClaim = (attempt: Attempt, claim: Claim, isFirst: boolean): Claimed => {
  const { engine, request } = attempt
  const dispatch = engine.batcher.send(claim.key, claim, isFirst ? Priority.claim : Priority.upkeep)
  if (dispatch._tag !== "Dispatch") return onClaimReply(attempt, claim, measured(request, dispatch, 0))
  const undo = (reply: Answer): void => {
    if ((dispatch.sentAt !== undefined || !isFirst) && mayHaveLanded(reply)) releaseLater(engine, claim)
  }
  return awaitClaim(attempt, dispatch, undo, (reply) => {
    measured(request, reply, dispatch.latency)
    if (reply._tag === "Failed") undo(reply)
    // The first claim was granted, and a lock has only kept it from being checked.
    if (reply._tag === "Locked" && !isFirst) releaseLater(engine, claim)
    if (reply._tag !== "Accepted") return onClaimReply(attempt, claim, reply, dispatch.sentAt)
    // An answer this slow may describe a claim that has lapsed since.
    const age = dispatch.askedAt + dispatch.latency - dispatch.sentAt!
    if (isFirst && age >= claim.ttl / 2) return sendClaim(attempt, claim, false)
    if (age < claim.ttl) return onClaimReply(attempt, claim, reply, dispatch.sentAt)
    undo(reply)
    return Exit.fail(storageError("claim", claim.key, "its answers take longer than claimTtl"))
  })
}

const onClaimReply = (attempt: Attempt, claim: Claim, reply: Answer, sentAt?: number): Claimed => {
  const { engine, request } = attempt
  switch (reply._tag) {
    case "Accepted": {
      if (engine.leases.refuses(request)) {
        releaseLater(engine, claim)
        return Exit.fail(storageError("claim", claim.key, layerClosed))
      }
      const local = engine.leases.get(claim.key)
      if (local === undefined) return Exit.succeed(new ClaimLease(engine, request, claim, sentAt))
      // Storage let an earlier claim of this process lapse, but that run still counts.
      releaseLater(engine, claim)
      return Exit.succeed(local.found())
    }
    case "Locked":
    case "Taken":
      return Exit.succeed(heldUnseen)
    case "Failed":
      return Exit.fail(storageError("claim", claim.key, reply.cause))
    default:
      return Exit.succeed(reply)
  }
}

const mayHaveLanded = (reply: Answer): boolean => reply._tag === "Accepted" || reply._tag === "Failed"

const releaseLater = (engine: Engine, { key, owner, ttl }: Claim): void => {
  if (engine.retries.size >= maxPendingReleases) return
  engine.retries.add({ _tag: "Release", key, owner }, ttl, () => engine.waiters.wakeOne(key))
}

/** A claim in storage: renewed while its handler runs, and until its confirm has landed. */
class ClaimLease extends ActiveLease {
  #unconfirmedOutcome: string | undefined = undefined
  #settled = false
  /** A renewal that crosses a confirm can outlive a short retention, as a new claim. */
  #renewalCrossed = false

  constructor(
    private readonly engine: Engine,
    request: ClaimRequest,
    private readonly claim: Claim,
    sentAt: number = engine.background.now()
  ) {
    super(engine.leases, request, sentAt)
    this.slot = claim.key
    this.renewAt = sentAt + claim.ttl / renewalsPerTtl
    engine.leases.add(this)
  }

  override found(): Found {
    const { fingerprint, ttl } = this.claim
    return this.#unconfirmedOutcome === undefined
      ? { _tag: "Held", fingerprint, age: this.engine.background.now() - this.since, expiresIn: ttl }
      : { _tag: "Processed", fingerprint, outcome: this.#unconfirmedOutcome }
  }

  override renew(now: number): void {
    const period = this.claim.ttl / renewalsPerTtl
    // The next one is due whether or not this one is answered: it may have gone down a dead connection.
    this.renewAt = now + period
    const onAnyReply = (reply: Answer): void => {
      if (reply._tag === "Processed" && !this.isRunning) this.leases.remove(this)
      if (this.isRunning || !mayHaveLanded(reply)) return
      if (this.#settled) releaseLater(this.engine, this.claim)
      else this.#renewalCrossed = true
    }
    const onReply = (reply: Answer): void => {
      onAnyReply(reply)
      if (this.#settled || reply._tag === "Accepted") return
      if (reply._tag !== "Failed" && reply._tag !== "Locked") return this.stop("taken")
      const failedAt = this.engine.background.now()
      this.renewAt = Math.min(this.renewAt, failedAt + period / 4)
      this.leases.remind(this.renewAt, failedAt)
    }
    const dispatch = this.engine.batcher.send(this.claim.key, this.claim, Priority.upkeep)
    if (dispatch._tag !== "Dispatch") return onReply(measured(this.request, dispatch, 0))
    dispatch.onLate = onAnyReply
    dispatch.listen((reply) => onReply(measured(this.request, reply, dispatch.latency)))
  }

  protected override sendConfirm(toOutcome: () => string): Effect.Effect<void, ClaimLost> {
    const { fingerprint, key, owner } = this.claim
    const { retention } = this.request.limits
    let made: Confirm | undefined
    const confirm = (): Confirm =>
      (made ??= { _tag: "Confirm", key, owner, fingerprint, outcome: toOutcome(), retention })
    return this.#await(this.engine.batcher.send(key, confirm, Priority.confirm), (reply) => {
      if (reply._tag === "Failed") return this.#confirmLater(confirm(), reply.cause)
      return this.#onConfirmed(reply) ? Exit.void : Exit.fail(new ClaimLost({ key, reason: "taken" }))
    })
  }

  protected override sendRelease(): Effect.Effect<void> {
    this.#settled = true
    this.leases.remove(this)
    const { key, owner } = this.claim
    return this.#await(this.engine.batcher.send(key, { _tag: "Release", key, owner }, Priority.upkeep), (reply) => {
      if (reply._tag === "Failed") releaseLater(this.engine, this.claim)
      else this.engine.waiters.wakeOne(key)
      return Exit.void
    })
  }

  #await<E>(dispatch: Answer | Dispatch, onReply: (reply: Answer) => Effect.Effect<void, E>): Effect.Effect<void, E> {
    if (dispatch._tag !== "Dispatch") return onReply(measured(this.request, dispatch, 0))
    // Once storage has an answer of its own for duplicates, this process must stop giving one.
    dispatch.onLate = (reply) => {
      if (reply._tag === "Accepted" || reply._tag === "Taken") this.leases.remove(this)
    }
    return dispatch.await((reply) => onReply(measured(this.request, reply, dispatch.latency)))
  }

  #onConfirmed(reply: Answer): boolean {
    this.#settled = true
    this.leases.remove(this)
    this.engine.waiters.wakeAll(this.claim.key)
    if (this.#renewalCrossed && reply._tag !== "Failed") releaseLater(this.engine, this.claim)
    if (reply._tag === "Accepted") return true
    if (reply._tag !== "Failed" && this.lost.error === undefined) this.request.caller.metrics.lostClaims(1)
    return false
  }

  // The work is done, so releasing would repeat it. Until storage answers, this process remembers in its place.
  #confirmLater(confirm: Confirm, cause: unknown): Effect.Effect<void, ClaimLost> {
    const { key } = confirm
    if (this.lost.error?.reason === "taken") return Exit.fail(new ClaimLost({ key, reason: "taken" }))
    this.#unconfirmedOutcome = confirm.outcome
    if (this.leases.get(key) === undefined) {
      this.slot = key
      this.leases.add(this)
    }
    this.request.caller.metrics.pendingConfirms(1)
    this.engine.waiters.wakeAll(key)
    this.engine.retries.add(confirm, Infinity, (reply) => {
      this.request.caller.metrics.pendingConfirms(-1)
      if (this.#onConfirmed(reply) || reply._tag === "Failed") return
      const warning = Effect.logWarning(
        "Another worker took a key before its run was recorded: the handler may have run twice"
      )
      this.engine.background.fork(Effect.annotateLogs(warning, { key }))
    })
    return Effect.logWarning("Storage failed at confirm, which is retried in the background").pipe(
      Effect.annotateLogs({ key, detail: describe(cause) })
    )
  }
}
