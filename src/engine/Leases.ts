import * as Effect from "effect/Effect"
import { Suspended } from "../compat/andThen.js"
import { Signal } from "../compat/Signal.js"
import { ClaimLost, type StorageError } from "../core/Errors.js"
import { type ClaimRequest, type Found, heldUnseen, type Lease } from "../core/Lease.js"
import { Alarm, type Background } from "./Background.js"

/**
 * A lease with its deadlines. This base stores nothing, and serves keyless calls. The members of `Lease` are own
 * properties, so that a decorator can spread it.
 */
export class ActiveLease implements Lease {
  readonly _tag = "Lease"
  readonly lost: Signal<ClaimLost> = new Signal()
  readonly confirm: Lease["confirm"] = (outcome, isFinalError) =>
    new Suspended(() => (this.#end() ? this.sendConfirm(outcome, isFinalError) : this.#loss("taken")))
  readonly release: Lease["release"] = new Suspended(() => (this.#end() ? this.sendRelease() : Effect.void))

  /** Where `Leases` files it: under its key, or under itself. */
  slot: string | ActiveLease = this
  /** True until its settlement begins. */
  isRunning = true
  renewAt = Infinity
  /** When the `grace` that a closing Layer gives it ends. */
  closeAt = Infinity

  constructor(
    readonly leases: Leases,
    readonly request: ClaimRequest,
    readonly since: number
  ) {}

  get maxRunAt(): number {
    return this.since + this.request.limits.maxRun
  }

  /** What a duplicate in this process is told, without asking storage. */
  found(): Found {
    return heldUnseen
  }

  renew(_now: number): void {}

  /** Tells the handler to stop. One that ignores a closing Layer keeps its claim, but never past `maxRun`. */
  stop(reason: ClaimLost["reason"]): void {
    if (!this.isRunning) return
    this.closeAt = Infinity
    if (reason !== "closed") this.leases.remove(this)
    if (this.lost.error === undefined) this.lost.fail(this.#loss(reason))
  }

  protected sendConfirm(_outcome: () => string, _isFinalError: boolean): Effect.Effect<void, ClaimLost | StorageError> {
    return this.sendRelease()
  }

  protected sendRelease(): Effect.Effect<void> {
    this.leases.remove(this)
    return Effect.void
  }

  #loss(reason: ClaimLost["reason"]): ClaimLost {
    return new ClaimLost({ key: this.request.key ?? "", reason })
  }

  #end(): boolean {
    const wasRunning = this.isRunning
    this.isRunning = false
    return wasRunning
  }
}

/** One Layer's leases. A single loop renews them, and stops the handlers whose time is up. */
export class Leases {
  readonly #leases = new Map<string | ActiveLease, ActiveLease>()
  readonly #alarm: Alarm
  #closingSince: number | undefined = undefined

  constructor(private readonly background: Background) {
    this.#alarm = new Alarm(background, (now) => this.#step(now))
  }

  get size(): number {
    return this.#leases.size
  }

  /** While the Layer closes, only handlers that are finishing may go on to their next step. */
  refuses({ caller }: ClaimRequest): boolean {
    return this.#closingSince !== undefined && caller.outer?.isRunning !== true
  }

  get(key: string): ActiveLease | undefined {
    return this.#leases.size === 0 ? undefined : this.#leases.get(key)
  }

  add(lease: ActiveLease): void {
    this.#leases.set(lease.slot, lease)
    this.remind(Math.min(lease.renewAt, lease.maxRunAt), lease.since)
    if (this.#closingSince !== undefined) this.#closeAt(lease, this.#closingSince + lease.request.limits.grace)
  }

  remove(lease: ActiveLease): void {
    this.#leases.delete(lease.slot)
    // Removing it again must not evict the key's next holder.
    lease.slot = lease
    if (this.#leases.size === 0) this.#alarm.rest()
  }

  remind(at: number, now: number): void {
    this.#alarm.set(at, now)
  }

  /** Starts the `grace` of every running handler, and gives the time at which the last of them must stop. */
  startClosing(): number {
    const now = (this.#closingSince = this.background.now())
    let lastStop = now
    for (const lease of this.#leases.values()) {
      if (!lease.isRunning) continue
      const at = now + lease.request.caller.startGrace()
      this.#closeAt(lease, at)
      lastStop = Math.max(lastStop, Math.min(at, lease.maxRunAt))
    }
    return lastStop
  }

  /** Stops what still runs, and gives the keys of finished runs that storage has not recorded. */
  close(): Array<string | undefined> {
    const unconfirmed = [...this.#leases.values()].filter((lease) => !lease.isRunning)
    for (const lease of this.#leases.values()) lease.stop("closed")
    this.#alarm.cancel()
    return unconfirmed.map((lease) => lease.request.key)
  }

  #closeAt(lease: ActiveLease, at: number): void {
    const now = this.background.now()
    if (at <= now) lease.stop("closed")
    else this.remind((lease.closeAt = at), now)
  }

  #step(now: number): number {
    let next = Infinity
    for (const lease of this.#leases.values()) {
      if (lease.closeAt <= now && lease.closeAt < lease.maxRunAt) lease.stop("closed")
      if (lease.isRunning && lease.maxRunAt <= now) {
        lease.stop("maxRun")
        continue
      }
      // Renewing a little early lets neighbours share a ring and a batch.
      if (lease.renewAt <= now + lease.request.limits.claimTtl / 20) lease.renew(now)
      next = Math.min(next, lease.renewAt, lease.isRunning ? Math.min(lease.closeAt, lease.maxRunAt) : Infinity)
    }
    // Many leases ring less often, so that going through them stays a small share of the time.
    return Math.max(next, now + this.#leases.size / 1000)
  }
}
