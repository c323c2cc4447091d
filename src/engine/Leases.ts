import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import type * as Fiber from "effect/Fiber"
import type * as FiberId from "effect/FiberId"
import { ClaimLost, type StorageError } from "../core/Errors.js"
import type { Held, Processed, Unreadable } from "../core/Backend.js"
import type { Holds } from "./Engine.js"
import type { Limits } from "../core/limits.js"
import type { Metrics } from "../guard/metrics.js"
import type { Reader } from "./SharedReads.js"

/** What storage needs to know about one guarded call. */
export interface Claimant extends Reader {
  /** The stored key; none for a keyless call. */
  readonly key: string | undefined
  readonly fingerprint: string | undefined
  readonly limits: Limits
  readonly metrics: Metrics
  /** The hold of the guard that this call runs inside. */
  readonly outer: Hold | undefined
}

/** Counts an answer from storage in the call's metrics. */
export const measured = <A extends { readonly _tag: string }>(claimant: Claimant, answer: A, latency: number): A => {
  claimant.metrics.storageLatency(latency)
  if (answer._tag === "Failed") claimant.metrics.storageErrors(1)
  return answer
}

/** What stands in a claim's way. */
export type Found = Held | Processed | Unreadable

/** A key whose holder cannot be seen, such as an open transaction. */
export const heldUnseen: Held = { _tag: "Held", fingerprint: undefined, age: 0, expiresIn: Infinity }

/** Why a handler was told to stop: its caller's `grace` ran out, or its claim is lost. */
export type StopReason = "grace" | ClaimLost["reason"]

/**
 * The right to run a handler, from claim to settlement. This base holds nothing in storage, and serves keyless calls.
 * `confirm` and `release` act when they are called; their Effects only wait for the answer.
 */
export class Hold {
  readonly _tag = "Hold"
  readonly holds: Holds
  readonly claimant: Claimant
  readonly since: number
  /** Where `Holds` files it: under its key, or under itself. */
  slot: string | Hold = this
  running = true
  stopped: StopReason | undefined = undefined
  onStop: (() => void) | undefined = undefined
  stopAt: number
  stopReason: StopReason = "maxRun"
  stoppedAt = Infinity
  /** When its `grace`, and that of the guards inside it, began. */
  graceFrom = Infinity
  renewAt = Infinity
  isBatch = false
  /** The keys of guards inside its handler whose last call failed. */
  innerFailures: Set<string> | undefined = undefined
  downstreamKey: string | undefined = undefined

  constructor(holds: Holds, claimant: Claimant, since: number) {
    this.holds = holds
    this.claimant = claimant
    this.since = since
    this.stopAt = since + claimant.limits.maxRun
  }

  get isKeyless(): boolean {
    return this.claimant.key === undefined
  }

  covers(key: string): boolean {
    return this.claimant.key === key
  }

  /** What a duplicate in this process is told, without asking storage. */
  found(): Found {
    return heldUnseen
  }

  /** What the handler needs on top of its caller's context. */
  provide(context: Context.Context<never>): Context.Context<never> {
    return context
  }

  isProvided(_context: Context.Context<never>): boolean {
    return true
  }

  renew(_now: number): void {}

  confirm(_toOutcome: () => string, _isFinalError: boolean): Effect.Effect<void, ClaimLost | StorageError> {
    return this.release()
  }

  release(): Effect.Effect<void> {
    this.running = false
    this.holds.remove(this)
    return Effect.void
  }

  /** The error for a handler that was stopped for any reason but its own caller's interruption. */
  lost(): ClaimLost | undefined {
    const { claimant, stopped } = this
    return stopped === undefined || stopped === "grace"
      ? undefined
      : new ClaimLost({ key: claimant.key ?? "", reason: stopped })
  }

  /** The caller is interrupted. Without a key no retry could replay the run, so there is nothing to finish it for. */
  interrupt(caller: Fiber.RuntimeFiber<unknown, unknown>, interruptor: FiberId.FiberId): void {
    const { background, interruptions } = this.holds
    const from = interruptions.beganAt(this, interruptor, background.now())
    caller.addObserver(() => interruptions.ended(from, interruptor, background.now()))
    this.stopAfterGrace("grace", from, this.isKeyless ? 0 : this.claimant.limits.grace)
  }

  /** Lets the handler go on until `grace` after `from`, at most. */
  stopAfterGrace(reason: StopReason, from: number, grace: number = this.claimant.limits.grace): void {
    const now = this.holds.background.now()
    this.graceFrom = Math.min(this.graceFrom, from)
    if (from + grace <= now) return this.stop(reason)
    if (from + grace >= this.stopAt) return
    this.stopAt = from + grace
    this.stopReason = reason
    this.holds.remind(this.stopAt, now)
  }

  stop(reason: StopReason): void {
    if (!this.running) return
    // A handler that ignores its interruption keeps its claim, but never past maxRun.
    this.stopAt = this.since + this.claimant.limits.maxRun
    this.stopReason = "maxRun"
    if (reason === "maxRun" || reason === "taken") this.holds.remove(this)
    if (this.stopped !== undefined) return
    this.stopped = reason
    this.stoppedAt = this.holds.background.now()
    this.graceFrom = Math.min(this.graceFrom, this.stoppedAt)
    if (reason !== "grace") this.claimant.metrics.lostClaims(1)
    this.onStop?.()
  }
}
