import * as Arr from "effect/Array"
import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Exit from "effect/Exit"
import { inspect } from "node:util"
import type { Operation, Reply } from "../../core/Backend.js"
import { InFlight, isIdempotencyError } from "../../core/Errors.js"
import { millisOf, type StorageFault } from "../faults.js"
import { claimsIn } from "./claims.js"
import { type Event, only } from "./Log.js"

const maxLines = 120

/** A value on one short line. */
export const brief = (value: unknown): string => {
  const text = value instanceof Error ? `${value.name}: ${value.message}` : inspect(value, { breakLength: Infinity })
  const [line = ""] = text.split("\n")
  return line.length > 140 ? `${line.slice(0, 139)}…` : line
}

const endings = { ack: "acked", lost: "THE ACK IS LOST", retry: "not acked", "dead-letter": "dead-lettered" }

const workerStates = {
  Crashed: "CRASHES",
  Frozen: "FREEZES",
  Thawed: "thaws",
  Closing: "starts to close its Layer",
  Closed: "has closed its Layer"
}

const faultTexts: Record<StorageFault["_tag"], string> = {
  ErrorBefore: "fails before the write",
  ErrorAfter: "fails after the write",
  LostReply: "will get no reply",
  Locked: "meets a lock",
  Resend: "will be sent again after",
  Delay: "is delayed by",
  SlowReply: "will get its reply after",
  Partition: "meets a partition of",
  Outage: "meets an outage of"
}

const replyTexts: Partial<Record<Reply["_tag"], string>> = { Accepted: "ok", Held: "in flight" }

const shortKey = (key: string): string => key.replace(/^idempotency:/, "")

const isInFlight = (exit: Exit.Exit<unknown, unknown>): boolean =>
  Exit.isFailure(exit) && Cause.squash(exit.cause) instanceof InFlight

export const describeExit = (exit: Exit.Exit<unknown, unknown>): string => {
  if (Exit.isSuccess(exit)) return exit.value === undefined ? "succeeds" : `returns ${brief(exit.value)}`
  if (Cause.isInterruptedOnly(exit.cause)) return "is interrupted"
  const error = Cause.squash(exit.cause)
  if (!isIdempotencyError(error) || error.next !== "retry") return `fails with ${brief(error)}`
  return `fails with ${error._tag}${"reason" in error ? ` (${error.reason})` : ""}`
}

/** The run as a person would read it. Owner tokens are left out, so one seed always gives one text. */
export const timelineOf = (events: ReadonlyArray<Event>, nameOf: (message: number) => string): string => {
  const claims = claimsIn(events)
  const name = (operation: Operation, index: number): string => {
    const isRenewal = operation._tag === "Claim" && (claims.get(operation.owner)?.made.index ?? index) < index
    return `${isRenewal ? "renew" : operation._tag.toLowerCase()} ${shortKey(operation.key)}`
  }
  const describe = (event: Event): string | undefined => {
    switch (event._tag) {
      case "Sent":
      case "Answered":
        return undefined
      case "Delivered":
        return `delivery ${event.attempt} brings ${nameOf(event.message)}`
      case "Interrupted":
        return `delivery ${event.attempt} IS INTERRUPTED`
      case "Finished":
        return `delivery ${event.attempt} ${describeExit(event.exit)} -> ${endings[event.next]}`
      case "Effect":
        return `* ${event.name}${event.key === undefined ? "" : ` (key ${event.key})`}`
      case "Faulted": {
        const { fault } = event
        const time = "duration" in fault ? ` ${Duration.format(millisOf(fault.duration))}` : ""
        return `FAULT: ${name(event.operation, event.index)} ${faultTexts[fault._tag]}${time}`
      }
      case "Applied":
        return `${name(event.operation, event.index)}: ${replyTexts[event.reply._tag] ?? event.reply._tag.toLowerCase()}`
      case "Note":
        return event.text
      default:
        return workerStates[event._tag]
    }
  }

  const turnedAway = new Set(
    only(events, "Finished").flatMap(({ attempt, exit }) => (isInFlight(exit) ? [attempt] : []))
  )
  const entryOf = (event: Event): Array<Entry> => {
    const text = describe(event)
    const isWait =
      event._tag === "Delivered" || event._tag === "Finished"
        ? turnedAway.has(event.attempt)
        : event._tag === "Applied" && event.reply._tag === "Held"
    return text === undefined ? [] : [{ ...event, text, isWait, givesUp: isWait && event._tag === "Finished" }]
  }
  const end = events.at(-1)?.at ?? 0
  const lapses = [...claims.values()].flatMap(({ key, lapses, made: { worker } }) =>
    lapses.filter((at) => at <= end).map((at) => ({ at, worker, text: `its claim on ${shortKey(key)} lapses` }))
  )
  const lines = foldRepeats(foldWaits([...lapses, ...events.flatMap(entryOf)].sort((a, b) => a.at - b.at)))
  const excess = lines.length - maxLines
  return (excess > 0 ? lines.toSpliced(maxLines / 2, excess, `  … ${excess} more lines`) : lines).join("\n")
}

interface Entry {
  readonly at: number
  readonly worker?: number
  readonly text: string
  /** Part of a delivery that only waited for a run in flight. */
  readonly isWait?: boolean
  readonly givesUp?: boolean
}

// A dead worker's claim turns many deliveries away, and they would bury the rest.
const foldWaits = (entries: ReadonlyArray<Entry>): Array<Entry> => {
  if (!Arr.isNonEmptyReadonlyArray(entries)) return []
  return Arr.groupWith(entries, (a, b) => a.isWait === true && b.isWait === true).flatMap((group) => {
    const count = group.filter(({ givesUp }) => givesUp).length
    return count < 2
      ? group
      : [{ at: group[0].at, text: `${count} deliveries in a row fail with InFlight -> not acked` }]
  })
}

// So would a worker's polls and renewals. Effects are never folded.
const foldRepeats = (entries: ReadonlyArray<Entry>): Array<string> => {
  const lines: Array<{ readonly entry: Entry; times: number }> = []
  const last = new Map<number | undefined, (typeof lines)[number]>()
  for (const entry of entries) {
    const previous = last.get(entry.worker)
    if (previous?.entry.text === entry.text && entry.worker !== undefined && !entry.text.startsWith("*"))
      previous.times++
    else last.set(entry.worker, lines[lines.push({ entry, times: 1 }) - 1]!)
  }
  return lines.map(({ entry: { at, text, worker }, times }) => {
    const who = worker === undefined ? "        " : `worker ${worker}`
    return `${(at / 1000).toFixed(3).padStart(10)}s  ${who}  ${text}${times === 1 ? "" : ` (${times} times)`}`
  })
}
