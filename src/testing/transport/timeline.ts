import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Exit from "effect/Exit"
import { inspect } from "node:util"
import type { Operation, Reply } from "../../storage/Backend.js"
import { millisOf, type StorageFault } from "../faults.js"
import { claimsIn } from "./claims.js"
import type { Event } from "./Log.js"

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

export const describeExit = (exit: Exit.Exit<unknown, unknown>): string => {
  if (Exit.isSuccess(exit)) return exit.value === undefined ? "succeeds" : `returns ${brief(exit.value)}`
  return Cause.isInterruptedOnly(exit.cause) ? "is interrupted" : `fails with ${brief(Cause.squash(exit.cause))}`
}

/** The run as a person would read it. Owner tokens are left out, so one seed always gives one text. */
export const timelineOf = (events: ReadonlyArray<Event>, nameOf: (message: number) => string): string => {
  const claims = claimsIn(events)
  const name = (operation: Operation, index: number): string => {
    const isRenewal = operation._tag === "Claim" && (claims.get(operation.owner)?.made.index ?? index) < index
    return `${isRenewal ? "renew" : operation._tag.toLowerCase()} ${operation.key.replace(/^idempotency:/, "")}`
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

  const end = events.at(-1)?.at ?? 0
  const lapses = [...claims.values()].flatMap(({ key, lapses, made: { worker } }) =>
    lapses.map((at) => ({ at, worker, text: `its claim on ${key.replace(/^idempotency:/, "")} lapses` }))
  )
  const entries = [...lapses, ...events.map((event) => ({ ...event, text: describe(event) }))]
  const lines: Array<{ readonly text: string; times: number }> = []
  const last = new Map<number, { text: string; line: (typeof lines)[number] }>()
  for (const { at, text, worker } of entries.toSorted((a, b) => a.at - b.at)) {
    if (text === undefined || at > end) continue
    const previous = last.get(worker)
    // Polls and renewals would bury the rest. Effects are never folded.
    if (previous?.text === text && !text.startsWith("*")) previous.line.times++
    else {
      const line = { text: `${(at / 1000).toFixed(3).padStart(10)}s  worker ${worker}  ${text}`, times: 1 }
      lines.push(line)
      last.set(worker, { text, line })
    }
  }
  const texts = lines.map(({ text, times }) => (times === 1 ? text : `${text} (${times} times)`))
  const excess = texts.length - maxLines
  return (excess > 0 ? texts.toSpliced(maxLines / 2, excess, `  … ${excess} more lines`) : texts).join("\n")
}
