import * as Arr from "effect/Array"
import * as Cause from "effect/Cause"
import * as Exit from "effect/Exit"
import { ClaimLost } from "../core/Errors.js"
import { claimsIn } from "./cluster/claims.js"
import { type Event, only } from "./cluster/Log.js"
import { describeExit } from "./cluster/timeline.js"
import { effectsIn } from "./deliver.js"

/** A claim whose run was cut short, so that the promise lets its effects repeat. */
interface VoidRun {
  readonly attempt: number
  /** Where in the log it began. */
  readonly from: number
}

/** The unconfirmed runs whose claim lapsed, or whose grace or maxRun ran out. A handler's own failure excuses nothing. */
export const voidRunsIn = (events: ReadonlyArray<Event>): Array<VoidRun> => {
  const unconfirmed = [...claimsIn(events).values()].filter(({ confirmed }) => confirmed === undefined)
  const finished = only(events, "Finished")
  return only(events, "Delivered").flatMap(({ attempt, index, worker }) => {
    const end = finished.find((event) => event.attempt === attempt)
    const isDuring = (event: Event): boolean =>
      event.worker === worker && event.index > index && event.index < (end?.index ?? Infinity)
    const wasStopped = (): boolean =>
      (end !== undefined && Exit.isFailure(end.exit) && Cause.squash(end.exit.cause) instanceof ClaimLost) ||
      events.some((event) =>
        event._tag === "Interrupted" ? event.attempt === attempt : event._tag === "Closing" && isDuring(event)
      )
    return unconfirmed
      .filter(({ lapses, made }) => isDuring(made) && (lapses.length > 0 || wasStopped()))
      .map(({ made }) => ({ attempt, from: made.index }))
  })
}

export const hangAdvice =
  "A handler hangs, or waits for real time or I/O. Time is virtual here: fakes must wait with Effect.sleep."

export const findUnacked = (
  events: ReadonlyArray<Event>,
  messages: number,
  nameOf: (message: number) => string
): string | undefined => {
  const finished = only(events, "Finished")
  for (let message = 0; message < messages; message++) {
    const ends = finished.filter((event) => event.message === message)
    if (ends.some(({ next }) => next === "ack")) continue
    const last = ends.at(-1)
    const why = last === undefined ? "" : `: its last delivery ${describeExit(last.exit)}`
    const hint = why.includes("(maxRun)")
      ? hangAdvice
      : "If that error is final, catch it in the handler, as your consumer would."
    return `${nameOf(message)} was never acked${why}\n${hint}`
  }
  return undefined
}

export const findRepeat = (events: ReadonlyArray<Event>, excuses: ReadonlyArray<VoidRun>): string | undefined => {
  const isExcused = ({ attempt, index, key }: Event<"Effect">): boolean =>
    key === undefined && excuses.some((run) => run.attempt === attempt && run.from < index)
  const counted = effectsIn(events).filter((effect) => !isExcused(effect))
  for (const { name } of counted) {
    const repeats = counted.filter((effect) => effect.name === name)
    if (repeats.length > 1)
      return `${JSON.stringify(name)} took effect ${repeats.length} times\n${advice(events, repeats)}`
  }
  return undefined
}

const advice = (events: ReadonlyArray<Event>, repeats: ReadonlyArray<Event<"Effect">>): string => {
  if (repeats.some(({ key }) => key !== undefined)) {
    return "Its idempotency key changed between runs. downstreamKey is the same in every run."
  }
  const attempts = new Set(repeats.map(({ attempt }) => attempt))
  if (voidRunsIn(events).some(({ attempt }) => attempts.has(attempt))) {
    return "A run that is cut short is repeated. Pass downstreamKey on, so that the other system drops the repeat."
  }
  if (only(events, "Finished").some(({ attempt, next }) => attempts.has(attempt) && next === "retry")) {
    return "The handler failed after it, and the retry repeated it. Give it a guard of its own, or pass downstreamKey on."
  }
  const messages = only(events, "Delivered").filter(({ attempt }) => attempts.has(attempt))
  return new Set(messages.map(({ message }) => message)).size > 1
    ? "Different messages caused it. If they should, put each one's id into the effect's name."
    : "Check that it is inside a guard, that the key is the same in every delivery, and that retention outlasts redelivery."
}

export const findMissing = (effects: ReadonlyArray<string>, expected: ReadonlyArray<string>): string | undefined => {
  const [missing] = Arr.difference(expected, effects)
  if (missing === undefined) return undefined
  return `${JSON.stringify(missing)} never took effect, though every message was acked\nIt does when each message is delivered once, in order.`
}
