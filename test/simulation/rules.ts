import type { Storage } from "effect-idempotency"
import type { SeenClaim } from "../../src/testing/cluster/claims.js"
import { only } from "../../src/testing/cluster/Log.js"
import type { Call, Facts, KnownRun } from "./Facts.js"

/** Yields each breach of one rule. */
type Rule = (facts: Facts) => Iterable<string>

// Alarms may ring this many milliseconds late.
const slack = 3

/** The scoped form runs on its caller's fiber, and so has no grace. */
const graceOf = (facts: Facts) => (facts.history.scenario.tier === "claim" ? 0 : facts.limits.grace)

/** The times at which a run may be told to stop, other than by losing its claim. */
const stopTimes = (facts: Facts, run: KnownRun) => [
  (run.call.interrupted?.at ?? Infinity) + graceOf(facts),
  (facts.when("Closing", run.worker)?.at ?? Infinity) + facts.limits.grace
]

const runBehind = (facts: Facts, call: Call) => facts.runs.find(({ id }) => id === call.got?.run)

const gotResult = (call: Call) => call.got?._tag === "Receipt" || call.got?._tag === "Declined"

/** The owner's claim landed after its caller had left, and the reply was lost: its worker cannot know of it. */
const landedUnheard = (facts: Facts, owner: string) => {
  const writes = only(facts.events, "Applied").filter(({ operation }) => operation.owner === owner)
  const last = writes.at(-1)!
  const caller = last.operation._tag === "Claim" ? facts.callOf(last.operation) : undefined
  return (
    (caller?.end?.index ?? Infinity) < last.index &&
    !facts.answers.some(({ index, operation }) => operation === last.operation && index > last.index)
  )
}

/** How long the call's claims waited in line up to an answer that its worker got. `timeout` counts from that answer. */
const inMovingLine = (facts: Facts, { key, start }: Call, until: number) => {
  const heard = facts.answers.filter(({ reply, worker }) => worker === start.worker && reply._tag !== "Failed")
  const askerOf = ({ operation }: { operation: Storage.Operation }) =>
    operation._tag === "Claim" ? facts.callOf(operation) : undefined
  let total = 0
  for (const ask of facts.sent.filter(({ index, worker }) => worker === start.worker && index > start.index)) {
    // It may share a duplicate's claim, but never a renewal.
    const asker = askerOf(ask)
    const isRenewal = facts.runs.some((run) => run.call === asker && run.start.index < ask.index)
    if (asker?.key !== key || isRenewal || ask.index > until) continue
    const before = heard.filter(({ index }) => index < ask.index)
    const joinedAt = Math.max(start.at, (before.findLast((answer) => askerOf(answer) === asker) ?? asker.start).at)
    total += Math.max(0, (before.at(-1)?.at ?? 0) - joinedAt)
  }
  return total
}

/** How long the call shared the read of a duplicate on its worker, before that one left and it had to ask afresh. */
const behindLeaver = (facts: Facts, call: Call, until: number) => {
  const ownAsk = facts.sent.find(({ operation }) => operation._tag === "Claim" && facts.callOf(operation) === call)
  const leftAt = facts.calls
    .filter(({ key, start }) => key === call.key && start.worker === call.start.worker)
    .flatMap(({ id, interrupted }) => (id === call.id || interrupted === undefined ? [] : [interrupted]))
    .filter(({ at, index }) => index < until && at <= (ownAsk?.at ?? Infinity))
  return Math.min(Math.max(0, ...leftAt.map(({ at }) => at - call.start.at)), 2 * facts.limits.timeout)
}

/** The promise, rule by rule. Every exception has to be earned by a fault that the log shows. */
export const rules = {
  *"a run starts under a live claim"(facts) {
    for (const run of facts.runs) {
      const { claim, id, start, worker } = run
      if (claim === undefined) yield `run ${id} started without a claim`
      // No guard can help a freeze between its last look at the clock and the handler's first instruction.
      else if (facts.lapsedBy(run, start.at) && !facts.frozen(worker, start.at, start.at)) {
        const renewed = facts.events.some(
          (event) =>
            event._tag === "Applied" &&
            event.operation.owner === claim.owner &&
            event.reply._tag === "Accepted" &&
            event.index < start.index &&
            event.at + claim.ttl > start.at
        )
        if (!renewed) yield `run ${id} started after its claim had lapsed`
      }
    }
  },

  *"one holder at a time"(facts) {
    for (const [first, second] of facts.pairs()) {
      const { at, index } = second.start
      if (index < facts.endIndex(first) && !facts.lapsedBy(first, at) && !facts.lapsedBy(second, at)) {
        yield `run ${second.id} started during run ${first.id}, and neither claim had lapsed`
      }
    }
  },

  *"a live worker keeps its claim"(facts) {
    for (const run of facts.runs) {
      const { claim, end, id, start, worker } = run
      const until = run.completed ? Infinity : (end?.at ?? Infinity)
      const lapse = claim?.lapses.find((at) => at > start.at && at < until)
      if (lapse === undefined || facts.impaired(worker, lapse - claim!.ttl, lapse)) continue
      // A claim that a rival has taken, or that is settled, can come back through a late renewal and lapse again.
      if (facts.lapsedBy(run, start.at) || (claim!.confirmed?.at ?? Infinity) < lapse) continue
      if (!facts.overranBy(run, Math.min(lapse, end?.at ?? Infinity))) yield `run ${id}'s claim lapsed for no reason`
    }
  },

  *"no run after a confirm"(facts) {
    for (const { claim, id } of facts.runs) {
      if (claim?.confirmed === undefined) continue
      const { at, index } = claim.confirmed
      for (const later of facts.runs) {
        const claimedAt = later.claim?.made.at ?? later.start.at
        const isAfter = later.claim?.key === claim.key && later.start.index > index
        if (isAfter && claimedAt < at + facts.limits.retention && !facts.lapsedBy(later, at)) {
          yield `run ${later.id} started after run ${id} was confirmed`
        }
      }
    }
  },

  *"completed work is confirmed, and never repeated while its claim stands"(facts) {
    for (const run of facts.runs) {
      const { claim, completed, id, worker } = run
      if (claim === undefined) continue
      if (!completed && claim.confirmed !== undefined) yield `run ${id} was confirmed without completing`
      if (completed && claim.confirmed === undefined && claim.lapses.length === 0)
        yield `run ${id} completed, but was released`
      const wasOffered = facts.sent.some(
        ({ operation }) => operation._tag === "Confirm" && operation.owner === claim.owner
      )
      if (completed && !wasOffered && facts.goneAt(worker) === Infinity && !facts.lapsedBy(run, run.end!.at)) {
        yield `run ${id} completed, but no confirm was sent`
      }
    }
    for (const [first, second] of facts.pairs()) {
      const isRepeat = first.completed && first.end!.index < second.start.index && first.claim?.confirmed === undefined
      if (isRepeat && !facts.lapsedBy(first, second.start.at) && !facts.lapsedBy(second, second.start.at)) {
        yield `run ${second.id} repeated run ${first.id}`
      }
    }
  },

  *"every acked message was handled"(facts) {
    for (const call of facts.calls) {
      const { amount, end, got, id, key } = call
      if (end === undefined || (end.next !== "ack" && end.next !== "lost") || got?._tag === "KeyReused") continue
      const isItsRun = (run: KnownRun) =>
        got?._tag === "ResultUnavailable"
          ? run.script.ends === "huge"
          : run.id === got?.run && (got._tag === "Declined") === (run.script.ends === "final")
      const handled = facts.runs.some(
        (run) =>
          run.completed &&
          run.end!.index < end.index &&
          run.call.key === key &&
          run.call.amount === amount &&
          isItsRun(run)
      )
      if (!handled) yield `delivery ${id} was acked, but no run had completed its message`
    }
  },

  *"all callers of a key see one result"(facts) {
    const { retention } = facts.limits
    for (const [first, second] of facts.pairs()) {
      const [a, b] = [first.claim?.confirmed, second.claim?.confirmed]
      if (a && b && Math.abs(a.at - b.at) < retention) yield `runs ${first.id} and ${second.id} were both confirmed`
    }
    for (const call of facts.calls.filter(gotResult)) {
      const run = runBehind(facts, call)
      const end = call.end!
      if (run?.end === undefined || (run.claim?.confirmed?.index ?? Infinity) < end.index) continue
      // Only the worker whose confirm failed may answer from memory, and only until it hears that it lost the key.
      const refusal = facts.toldAbout(run).find(({ reply }) => reply._tag === "Taken")
      if (end.worker !== run.worker || !facts.troubled(run.worker, run.end.at, end.at)) {
        yield `delivery ${call.id} got the result of run ${run.id}, which storage had not confirmed`
      } else if (refusal !== undefined && refusal.at < call.start.at) {
        yield `delivery ${call.id} got the result of run ${run.id}, which storage had refused`
      }
    }
    for (const run of facts.runs) {
      const reply = facts.toldAbout(run).find(({ operation }) => operation._tag === "Confirm")
      const inTime = reply?.reply._tag === "Taken" && reply.at < (run.end?.at ?? 0) + facts.limits.timeout
      if (
        inTime &&
        gotResult(run.call) &&
        reply.index < run.call.end!.index &&
        !facts.frozen(run.worker, run.end!.at, run.call.end!.at)
      ) {
        yield `run ${run.id}'s confirm was refused, but its caller got a result`
      }
    }
  },

  *"a run is stopped only for a reason, and then in time"(facts) {
    for (const run of facts.runs) {
      const { end, id, script, start, worker } = run
      if (end === undefined) continue
      const stops = stopTimes(facts, run)
      const mayStop = Math.min(...stops) <= end.at || facts.overranBy(run, end.at) || facts.lapsedBy(run, end.at)
      if (run.interrupted && !mayStop) yield `run ${id} was interrupted for no reason`
      const told = facts
        .toldAbout(run)
        .find(({ index, reply }) => index > start.index && (reply._tag === "Held" || reply._tag === "Processed"))
      // A reply that comes after the timeout is not listened to.
      const lostAt = told && !facts.troubled(worker, told.at - facts.limits.timeout, told.at) ? told.at : Infinity
      const due = Math.min(
        ...stops.map((at) => Math.max(at, start.at + facts.limits.grace)),
        start.at + facts.limits.maxRun,
        lostAt
      )
      if (
        end.at > Math.max(due, script.stubborn ? start.at + script.takes : 0) + slack &&
        !facts.frozen(worker, start.at, end.at)
      ) {
        yield `run ${id} should have been stopped at ${due} ms`
      }
    }
  },

  *"every error has its cause"(facts) {
    for (const call of facts.calls) {
      if (call.end === undefined) continue
      const own = facts.runs.filter((run) => run.call === call)
      if (own.length > 1) yield `delivery ${call.id} ran the handler ${own.length} times`
      else if (!isExplained(facts, call, own[0])) yield `nothing explains the ${call.got?._tag} of delivery ${call.id}`
    }
  },

  *"a call that runs nothing ends within wait and timeout"(facts) {
    const { timeout, wait } = facts.limits
    for (const call of facts.calls) {
      const { end, id, start } = call
      const ready = facts.runs.find((run) => run.call === call)?.start ?? end
      if (ready === undefined || facts.frozen(start.worker, start.at, ready.at)) continue
      // The first ask, the last, and each check of a slow grant have their own timeout.
      const asked =
        2 +
        facts.answers.filter(
          ({ operation, reply, index }) =>
            operation._tag === "Claim" &&
            reply._tag === "Accepted" &&
            index < ready.index &&
            facts.callOf(operation) === call
        ).length
      const uncounted = inMovingLine(facts, call, ready.index) + behindLeaver(facts, call, ready.index)
      if (ready.at > start.at + wait + asked * (timeout + slack) + uncounted) {
        yield `delivery ${id} waited until ${ready.at} ms`
      }
    }
  },

  *"every message is handled once faults stop"(facts) {
    for (const message of facts.history.scenario.messages.keys()) {
      const isSettled = ({ end }: Call) =>
        end?.message === message && (end.next === "ack" || end.next === "dead-letter")
      if (!facts.calls.some(isSettled)) yield `message ${message} was never acked`
    }
  },

  *"nothing is left behind"(facts) {
    yield* facts.history.leftBehind
    for (const { confirmed, key, lapses, made, owner, released, ttl } of facts.claims) {
      const lapse = lapses.at(-1)
      if (lapse === undefined || released !== undefined || (confirmed?.at ?? -1) > lapse - ttl) continue
      if (landedUnheard(facts, owner)) continue
      // It lapsed while its worker still waited for the reply.
      if (facts.troubled(made.worker, lapse, lapse)) continue
      // A rival took it before it could be settled.
      if (
        facts.claims.some((rival) => rival.key === key && rival.made.at >= lapse) &&
        facts.troubled(made.worker, lapse - ttl, lapse)
      )
        continue
      if (facts.runs.some((run) => run.claim?.made === made && run.script.stubborn && facts.overranBy(run, lapse)))
        continue
      if (!facts.impaired(made.worker, lapse - ttl, lapse))
        yield `worker ${made.worker}'s claim of ${made.at} ms was left to lapse`
    }
  }
} satisfies Record<string, Rule>

const isExplained = (facts: Facts, call: Call, own: KnownRun | undefined): boolean => {
  const { amount, got, key, start } = call
  const { at, index, worker } = call.end!
  const isClosing = (facts.when("Closing", worker)?.index ?? Infinity) < index
  const mayBlock = ({ released }: SeenClaim) => (released?.index ?? Infinity) > start.index
  const rivals = facts.claims.filter((claim) => claim.made.index < index && facts.callOf(claim)?.key === key)
  switch (got?._tag) {
    case "Receipt":
    case "Declined":
      return own === undefined || got.run === own.id
    case "Passing":
    case "Defect":
      return got.run === own?.id
    case "ResultUnavailable":
      return own === undefined
    case "Interrupted":
      return call.interrupted !== undefined
    case "StorageError":
      return own === undefined && (isClosing || facts.troubled(worker, start.at, at))
    case "InFlight":
      return (
        own === undefined &&
        at >= start.at + facts.limits.wait &&
        (rivals.some(mayBlock) || facts.troubled(worker, start.at, at))
      )
    case "KeyReused":
      return own === undefined && rivals.some((claim) => facts.callOf(claim)!.amount !== amount)
    case "ClaimLost":
      // A confirm that is sent twice can outlast a short retention, and meet the key's next holder.
      if (got.reason === "taken" && (own?.claim?.confirmed?.at ?? Infinity) + facts.limits.retention <= at) return true
      if (own === undefined) return facts.history.scenario.tier === "claim" && isClosing
      return got.reason === "taken"
        ? facts.lapsedBy(own, at)
        : got.reason === "maxRun"
          ? facts.overranBy(own, at)
          : isClosing
    default:
      return false
  }
}

export type RuleName = keyof typeof rules

/** Every breach in a history. */
export const breachesOf = (facts: Facts) =>
  Object.entries(rules).flatMap(([rule, check]) =>
    Array.from(check(facts), (text) => ({ rule: rule as RuleName, text }))
  )
