import { Effect, Exit } from "effect"
import type { Storage } from "effect-idempotency"
import { type Fact, type Ledger, now } from "./ledger.js"

const shortestStall = 100

/** Writes down whenever this process's event loop stands still. Returns the way to stop. */
export const witnessStalls = (ledger: Ledger) => {
  let last = now()
  const tick = () => {
    if (now() - last >= shortestStall) ledger.append({ type: "stall", from: last })
    last = now()
  }
  const timer = setInterval(tick, 20)
  return () => (tick(), clearInterval(timer))
}

/** A backend that changes nothing, and writes down the store's answers before the guard hears them. */
export const witnessStore = (backend: Storage.Backend, ledger: Ledger) => {
  const newestClaims = new Map<string, { owner: string; sent: number }>()

  const factsOf = (operation: Storage.Operation, reply: Storage.Reply, sent: number): Array<Fact> => {
    const { key, owner: run } = operation
    if (operation._tag === "Release" || reply._tag === "Failed" || reply._tag === "Locked") return []
    const newest = newestClaims.get(key)
    if (reply._tag !== "Accepted") return newest?.owner === run ? [{ type: "refused", run }] : []
    if (operation._tag === "Confirm") return [{ type: "confirmed", run }]
    if (newest === undefined || newest.sent <= sent) newestClaims.set(key, { owner: run, sent })
    return [{ type: "claimed", run, sent, ttl: operation.ttl }]
  }

  const execute: Storage.Backend["execute"] = (operations) => {
    const sent = now()
    const answer = backend.execute(operations)
    return Effect.onExit(Effect.isEffect(answer) ? answer : Effect.succeed(answer), (exit) =>
      Effect.sync(() => {
        const replies = Exit.isSuccess(exit) ? exit.value : []
        const facts = replies.flatMap((reply, index) => factsOf(operations[index]!, reply, sent))
        if (Exit.isFailure(exit) || replies.some((reply) => reply._tag === "Failed"))
          facts.push({ type: "storageFailed" })
        if (now() - sent >= shortestStall) facts.push({ type: "stall", from: sent })
        ledger.append(...facts)
      })
    )
  }

  return { backend: { ...backend, execute }, ownerOf: (key: string) => newestClaims.get(key)?.owner }
}
