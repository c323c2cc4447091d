import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { ClaimLost, type StorageError } from "../core/Errors.js"
import { awaitClaim } from "./awaitClaim.js"
import type { Claim, Confirm } from "../core/Backend.js"
import { type Answer, Priority, type Request } from "./Batcher.js"
import { describe, layerClosed, storageError } from "../core/failure.js"
import { type Claimant, type Found, heldUnseen, Hold, measured } from "./Leases.js"
import { newOwner } from "./owner.js"
import type { Holds } from "./Engine.js"

// A claim survives two failed renewals in a row, and failures are retried sooner than that.
const renewalsPerTtl = 3
// In a long outage the oldest failed claims are the ones that may have landed. Any others lapse by themselves.
const maxPendingReleases = 10_000

/** Claims a key in storage, unless this process holds it already. */
export const claimKey = (holds: Holds, claimant: Claimant, key: string): Effect.Effect<Hold | Found, StorageError> => {
  if (holds.refuses(claimant)) return Exit.fail(storageError("claim", key, layerClosed))
  const local = holds.get(key)
  if (local !== undefined) return Exit.succeed(local.found())
  const { fingerprint, limits } = claimant
  const claim: Claim = {
    _tag: "Claim",
    key,
    owner: newOwner(),
    holder: holds.holder,
    fingerprint,
    ttl: limits.claimTtl
  }
  return sendClaim(holds, claimant, claim, true)
}

const sendClaim = (
  holds: Holds,
  claimant: Claimant,
  claim: Claim,
  isFirst: boolean
): Effect.Effect<Hold | Found, StorageError> => {
  const request = holds.batcher.send(claim.key, claim, isFirst ? Priority.claim : Priority.upkeep)
  if (request._tag !== "Request") return onClaimReply(holds, claimant, claim, measured(claimant, request, 0), undefined)
  const undo = (reply: Answer): void => {
    if ((request.sentAt !== undefined || !isFirst) && mayHaveLanded(reply)) releaseLater(holds, claim)
  }
  return awaitClaim(holds, claimant, request, undo, (reply) => {
    measured(claimant, reply, request.latency)
    if (reply._tag === "Failed") undo(reply)
    // The first claim was granted, and a lock has only kept it from being checked.
    if (reply._tag === "Locked" && !isFirst) releaseLater(holds, claim)
    if (reply._tag !== "Accepted") return onClaimReply(holds, claimant, claim, reply, request.sentAt)
    // An answer this slow may describe a claim that has lapsed since.
    const age = request.askedAt + request.latency - request.sentAt!
    if (isFirst && age >= claim.ttl / 2) return sendClaim(holds, claimant, claim, false)
    if (age < claim.ttl) return onClaimReply(holds, claimant, claim, reply, request.sentAt)
    undo(reply)
    return Exit.fail(storageError("claim", claim.key, "its answers take longer than claimTtl"))
  })
}

const onClaimReply = (
  holds: Holds,
  claimant: Claimant,
  claim: Claim,
  reply: Answer,
  sentAt: number | undefined
): Effect.Effect<Hold | Found, StorageError> => {
  switch (reply._tag) {
    case "Accepted": {
      if (holds.refuses(claimant)) {
        releaseLater(holds, claim)
        return Exit.fail(storageError("claim", claim.key, layerClosed))
      }
      const local = holds.get(claim.key)
      if (local === undefined)
        return Exit.succeed(new ClaimHold(holds, claimant, claim, sentAt ?? holds.background.now()))
      // Storage let an earlier claim of this process lapse, but that run still counts.
      releaseLater(holds, claim)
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

const releaseLater = (holds: Holds, { key, owner, ttl }: Claim): void => {
  if (holds.retries.size >= maxPendingReleases) return
  holds.retries.add({ _tag: "Release", key, owner }, ttl, () => holds.waiters.wakeOne(key))
}

/** A claim in storage: renewed while its handler runs, and until its confirm has landed. */
class ClaimHold extends Hold {
  readonly #claim: Claim
  #unconfirmedOutcome: string | undefined = undefined
  #settled = false
  /** A renewal that crosses a confirm can outlive a short retention, as a new claim. */
  #renewalCrossed = false

  constructor(holds: Holds, claimant: Claimant, claim: Claim, sentAt: number) {
    super(holds, claimant, sentAt)
    this.#claim = claim
    this.slot = claim.key
    this.renewAt = sentAt + claim.ttl / renewalsPerTtl
    holds.add(this)
  }

  override found(): Found {
    const { fingerprint, ttl } = this.#claim
    return this.#unconfirmedOutcome === undefined
      ? { _tag: "Held", fingerprint, age: this.holds.background.now() - this.since, expiresIn: ttl }
      : { _tag: "Processed", fingerprint, outcome: this.#unconfirmedOutcome }
  }

  override renew(now: number): void {
    const period = this.#claim.ttl / renewalsPerTtl
    // The next one is due whether or not this one is answered: it may have gone down a dead connection.
    this.renewAt = now + period
    const onAnyReply = (reply: Answer): void => {
      if (reply._tag === "Processed" && !this.running) this.holds.remove(this)
      if (this.running || !mayHaveLanded(reply)) return
      if (this.#settled) releaseLater(this.holds, this.#claim)
      else this.#renewalCrossed = true
    }
    const onReply = (reply: Answer): void => {
      onAnyReply(reply)
      if (this.#settled || reply._tag === "Accepted") return
      if (reply._tag !== "Failed" && reply._tag !== "Locked") return this.stop("taken")
      const failedAt = this.holds.background.now()
      this.renewAt = Math.min(this.renewAt, failedAt + period / 4)
      this.holds.remind(this.renewAt, failedAt)
    }
    const request = this.holds.batcher.send(this.#claim.key, this.#claim, Priority.upkeep)
    if (request._tag !== "Request") return onReply(measured(this.claimant, request, 0))
    request.onLate = onAnyReply
    request.listen((reply) => onReply(measured(this.claimant, reply, request.latency)))
  }

  override confirm(toOutcome: () => string): Effect.Effect<void, ClaimLost> {
    this.running = false
    const { fingerprint, key, owner } = this.#claim
    const { retention } = this.claimant.limits
    let made: Confirm | undefined
    const confirm = (): Confirm =>
      (made ??= { _tag: "Confirm", key, owner, fingerprint, outcome: toOutcome(), retention })
    return this.#await(this.holds.batcher.send(key, confirm, Priority.confirm), (reply) => {
      if (reply._tag === "Failed") return this.#confirmLater(confirm(), reply.cause)
      return this.#onConfirmed(reply) ? Exit.void : Exit.fail(new ClaimLost({ key, reason: "taken" }))
    })
  }

  override release(): Effect.Effect<void> {
    this.running = false
    this.#settled = true
    this.holds.remove(this)
    const { key, owner } = this.#claim
    return this.#await(this.holds.batcher.send(key, { _tag: "Release", key, owner }, Priority.upkeep), (reply) => {
      if (reply._tag === "Failed") releaseLater(this.holds, this.#claim)
      else this.holds.waiters.wakeOne(key)
      return Exit.void
    })
  }

  #await<E>(request: Answer | Request, onReply: (reply: Answer) => Effect.Effect<void, E>): Effect.Effect<void, E> {
    if (request._tag !== "Request") return onReply(measured(this.claimant, request, 0))
    // Once storage has an answer of its own for duplicates, this process must stop giving one.
    request.onLate = (reply) => {
      if (reply._tag === "Accepted" || reply._tag === "Taken") this.holds.remove(this)
    }
    return Effect.async((resume) =>
      request.listen((reply) => resume(onReply(measured(this.claimant, reply, request.latency))))
    )
  }

  #onConfirmed(reply: Answer): boolean {
    this.#settled = true
    this.holds.remove(this)
    this.holds.waiters.wakeAll(this.#claim.key)
    if (this.#renewalCrossed && reply._tag !== "Failed") releaseLater(this.holds, this.#claim)
    if (reply._tag === "Accepted") return true
    if (reply._tag !== "Failed" && this.stopped === undefined) this.claimant.metrics.lostClaims(1)
    return false
  }

  // The work is done, so releasing would repeat it. Until storage answers, this process remembers in its place.
  #confirmLater(confirm: Confirm, cause: unknown): Effect.Effect<void, ClaimLost> {
    const { key } = confirm
    if (this.stopped === "taken") return Exit.fail(new ClaimLost({ key, reason: "taken" }))
    this.#unconfirmedOutcome = confirm.outcome
    if (this.holds.get(key) === undefined) {
      this.slot = key
      this.holds.add(this)
    }
    this.claimant.metrics.pendingConfirms(1)
    this.holds.waiters.wakeAll(key)
    this.holds.retries.add(confirm, Infinity, (reply) => {
      this.claimant.metrics.pendingConfirms(-1)
      if (this.#onConfirmed(reply) || reply._tag === "Failed") return
      const warning = Effect.logWarning(
        "Another worker took a key before its run was recorded: the handler may have run twice"
      )
      this.holds.background.fork(Effect.annotateLogs(warning, { key }))
    })
    return Effect.logWarning("Storage failed at confirm, which is retried in the background").pipe(
      Effect.annotateLogs({ key, detail: describe(cause) })
    )
  }
}
