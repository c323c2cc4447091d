import { Cause, Exit } from "effect"
import { millisOf } from "../../src/testing/faults.js"
import { claimsIn, type SeenClaim } from "../../src/testing/cluster/claims.js"
import { type Event, only } from "../../src/testing/cluster/Log.js"
import type { Limits } from "./scenario.js"
import type { History, Run } from "./simulate.js"

/** One delivery, from its caller's side. */
export interface Call {
  readonly id: number
  readonly key: string
  readonly amount: number
  readonly start: Event<"Delivered">
  readonly end: Event<"Finished"> | undefined
  readonly interrupted: Event | undefined
  /** Its value, error or defect; `Interrupted` or `Receipt` where that has no tag. */
  readonly got: { readonly _tag: string; readonly run?: number; readonly reason?: string } | undefined
}

export interface KnownRun extends Run {
  readonly call: Call
  readonly worker: number
  /** The last claim that its caller was granted before it started. */
  readonly claim: SeenClaim | undefined
  /** It reached a result or a final error, so it has to be confirmed. */
  readonly completed: boolean
}

interface Span {
  readonly worker: number
  readonly from: number
  readonly to: number
}

const overlaps = (spans: ReadonlyArray<Span>, worker: number, from: number, to: number) =>
  spans.filter((span) => span.worker === worker && span.from <= to && span.to >= from).length

const resultOf = (exit: Exit.Exit<unknown, unknown>): Call["got"] => {
  if (Exit.isSuccess(exit)) return { _tag: "Receipt", ...(exit.value as object) }
  return Cause.isInterruptedOnly(exit.cause) ? { _tag: "Interrupted" } : (Cause.squash(exit.cause) as Call["got"])
}

/** A history, indexed. It knows only what handlers, callers and the store could see: nothing from inside the guard. */
export class Facts {
  readonly history: History
  readonly events: ReadonlyArray<Event>
  readonly limits: Limits
  readonly calls: ReadonlyArray<Call>
  readonly runs: ReadonlyArray<KnownRun>
  readonly claims: ReadonlyArray<SeenClaim>
  readonly answers: ReadonlyArray<Event<"Answered">>
  readonly sent: ReadonlyArray<Event<"Sent">>
  readonly #freezes: Array<Span> = []
  readonly #outages: Array<Span> = []
  readonly #mishaps: Array<Span> = []

  constructor(history: History) {
    const { events, runs, scenario } = history
    this.history = history
    this.events = events
    this.limits = scenario.limits
    this.claims = [...claimsIn(events).values()]
    this.answers = only(events, "Answered")
    this.sent = only(events, "Sent")
    const finished = only(events, "Finished")
    const interrupts = only(events, "Interrupted")
    this.calls = only(events, "Delivered").map((start) => {
      const { amount, id: key } = scenario.messages[start.message]!
      const end = finished.find(({ attempt }) => attempt === start.attempt)
      const interrupted = interrupts.find(({ attempt }) => attempt === start.attempt)
      return { id: start.attempt, key, amount, start, end, interrupted, got: end && resultOf(end.exit) }
    })
    this.runs = runs.map((run) => {
      const call = this.calls.find(({ id }) => id === run.attempt)!
      const claim = this.claims.findLast((claim) => this.callOf(claim) === call && claim.made.index < run.start.index)
      const completed = run.interrupted === false && ["succeed", "huge", "final"].includes(run.script.ends)
      return { ...run, call, worker: run.start.worker, claim, completed }
    })

    for (const { at, index, worker } of only(events, "Frozen")) {
      const thaw = events.find((event) => event._tag === "Thawed" && event.worker === worker && event.index > index)
      this.#freezes.push({ worker, from: at, to: thaw?.at ?? Infinity })
    }
    const roundTrip = 2 * millisOf(scenario.schedule.latency ?? "0 millis")
    for (const { at, fault, worker } of only(events, "Faulted")) {
      const lasts =
        "duration" in fault ? millisOf(fault.duration) : fault._tag === "LostReply" ? this.limits.timeout : 0
      // With one batch at a time, a slow operation holds up all the others.
      const blocksAll = fault._tag === "Partition" || fault._tag === "Outage" || (scenario.batching && lasts > 0)
      ;(blocksAll ? this.#outages : this.#mishaps).push({ worker, from: at, to: at + lasts + roundTrip })
    }
  }

  callOf(claim: { readonly ttl: number }) {
    return this.calls.find(({ id }) => this.limits.claimTtl + id === claim.ttl)
  }

  /** When a worker crashed, or began or ended closing. */
  when(tag: "Crashed" | "Closing" | "Closed", worker: number): Event | undefined {
    return this.events.find((event) => event._tag === tag && event.worker === worker)
  }

  /** From when a worker can no longer reach storage. */
  goneAt(worker: number) {
    return (this.when("Crashed", worker) ?? this.when("Closed", worker))?.at ?? Infinity
  }

  frozen(worker: number, from: number, to: number) {
    return overlaps(this.#freezes, worker, from, to) > 0
  }

  /** Some fault touched the worker in this time. That can fail one operation. */
  troubled(worker: number, from: number, to: number) {
    return this.impaired(worker, from, to) || overlaps(this.#mishaps, worker, from, to) > 0
  }

  /** Enough went wrong to cost a claim. One failed, slow or lost operation is not enough. */
  impaired(worker: number, from: number, to: number) {
    return (
      this.goneAt(worker) <= to ||
      this.frozen(worker, from, to) ||
      overlaps(this.#outages, worker, from, to) > 0 ||
      overlaps(this.#mishaps, worker, from, to) > 1
    )
  }

  lapsedBy({ claim }: KnownRun, at: number) {
    return claim !== undefined && (claim.lapses[0] ?? Infinity) <= at
  }

  /** `maxRun` counts from when the claim was asked for, which is no earlier than the delivery. */
  overranBy(run: KnownRun, at: number) {
    return at >= run.call.start.at + this.limits.maxRun
  }

  /** Where in the log a run stops being active. */
  endIndex(run: KnownRun) {
    return (run.end ?? this.when("Crashed", run.worker))?.index ?? Infinity
  }

  /** The replies that a run's worker got about its claim. */
  toldAbout(run: KnownRun) {
    return this.answers.filter(({ operation }) => operation.owner === run.claim?.owner)
  }

  /** Pairs of runs of one key, the earlier start first. */
  *pairs(): Generator<[KnownRun, KnownRun]> {
    for (const first of this.runs) {
      for (const second of this.runs)
        if (first.id < second.id && first.call.key === second.call.key) yield [first, second]
    }
  }
}
