import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberRef from "effect/FiberRef"
import { andThen } from "../compat/andThen.js"
import { InvalidKey } from "../core/Errors.js"
import type { Lease, Wanted } from "../core/Lease.js"
import { Call, type CallInput, currentCall } from "./Call.js"
import { reportTo } from "./innerFailures.js"
import type { AnyEffect } from "./Options.js"
import { answerDuplicate } from "./replay.js"
import { noteRun, traced } from "./telemetry.js"

/** Starts a call. It is uninterruptible except where it waits, so that no lease is left without a settlement. */
export const enter = <A>(toInput: () => CallInput | InvalidKey, body: (call: Call) => AnyEffect<A>): AnyEffect<A> =>
  Effect.uninterruptibleMask((restore) => {
    const input = toInput()
    if (input instanceof InvalidKey) return refuse(input)
    const call = new Call(input, restore)
    const run = traced(call, body)
    return call.outer === undefined ? run : reportTo(call.outer, call.key ?? "", run, call)
  })

const refuse = (error: InvalidKey): AnyEffect<never> =>
  Effect.flatMap(FiberRef.get(currentCall), (outer) =>
    outer === undefined ? Exit.fail(error) : reportTo(outer, error.key, Exit.fail(error), undefined)
  )

const lostTransaction =
  "Storage.claim gave a lease without its transaction, so the handler's writes would not join it. A decorator must keep the rest of a lease: { ...lease, confirm }"

/**
 * Claims the call's key, and hands the lease to `use`, which must settle it. A duplicate gets its answer from the
 * record that it met, and `use` does not run.
 */
export const acquire = (call: Call, use: (lease: Lease) => AnyEffect): AnyEffect =>
  andThen(call.storage.claim(call), (found) => {
    // One record cannot answer for a group, which is then taken apart.
    if (found._tag !== "Lease") return call.isGroup ? Exit.void : answerDuplicate(call, call as Wanted, found)
    if (call.transaction !== undefined && found.transaction === undefined) {
      return Effect.zipRight(found.release, Effect.dieMessage(lostTransaction))
    }
    call.isRunning = true
    noteRun(call)
    return use(found)
  })
