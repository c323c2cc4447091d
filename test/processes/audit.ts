import { Array as Arrays } from "effect"
import { type FaultKind, type Line, type LineOf, only } from "./ledger.js"

/**
 * Why a run's effect was allowed to happen again. Each but the last needs a claim that really lapsed, unconfirmed.
 * `stalled` is a freeze or outage that no test caused but the worker measured, as on an overloaded machine.
 */
export type Cause = "killed" | "frozen" | "outage" | "stalled" | "lostWrite"

interface Span {
  readonly from: number
  readonly to: number
}

/** An acknowledged write: it took effect between `sent` and `at`, and holds the key at least `until`. */
interface Write {
  readonly sent: number
  readonly at: number
  readonly until: number
}

// The store's clock is not ours, and rounds.
const clockSlack = 20
const lapseCauses = {
  kill: "killed",
  freeze: "frozen",
  outage: "outage",
  dataLoss: "outage",
  harmless: undefined
} as const

const overlap = (a: Span, b: Span) => a.from <= b.to && b.from <= a.to
/** Neither write can have run out before the other was made, so a sound store would have refused one. */
const collide = (a: Write, b: Write) => a.at < b.until - clockSlack && b.at < a.until - clockSlack

/** How much of `window` lies in at least one of `spans`. */
const covered = (spans: ReadonlyArray<Span>, window: Span) => {
  let [total, reached] = [0, window.from]
  for (const { from, to } of spans.toSorted((a, b) => a.from - b.from)) {
    total += Math.max(0, Math.min(to, window.to) - Math.max(from, reached))
    reached = Math.max(reached, to)
  }
  return total
}

const faultsIn = (lines: ReadonlyArray<Line>) => {
  const faults: Array<{ kind: FaultKind; victim: string | undefined; from: number; to: number }> = []
  for (const line of lines) {
    if (line.type === "fault") faults.push({ kind: line.kind, victim: line.victim, from: line.at, to: Infinity })
    if (line.type === "healed") faults.at(-1)!.to = line.at
  }
  return faults
}

/**
 * Checks a ledger of deliveries whose retention outlasts the test. It knows nothing of the guard but the promise: every
 * message is handled, no ack comes before its work, and an effect repeats only for a cause that the ledger shows.
 */
export const audit = (lines: ReadonlyArray<Line>, ids: ReadonlyArray<string>) => {
  const faults = faultsIn(lines)
  const stalls = only(lines, "stall")
  const effects = Arrays.groupBy(only(lines, "effect"), (line) => line.id)
  const acks = Arrays.groupBy(only(lines, "ack"), (line) => line.id)
  const history = Arrays.groupBy(
    lines.filter((line) => "run" in line),
    (line) => line.run
  )

  const claimsOf = ({ run }: LineOf<"effect">): Array<Write> => {
    // A run that was told it had lost gives back whatever a renewal under way still won for it.
    const refusedAt = only(history[run]!, "refused")[0]?.at ?? Infinity
    return only(history[run]!, "claimed")
      .map(({ at, sent, ttl }) => ({ sent, at, until: sent + ttl }))
      .filter((claim, index) => index === 0 || claim.until < refusedAt)
  }

  // A replay in another process proves a confirm whose own reply nobody lived to see.
  const confirmsOf = (effect: LineOf<"effect">): Array<Write> =>
    history[effect.run]!.filter((line) => line.type === "confirmed" || (line.type === "ack" && line.by !== effect.by))
      .slice(0, 1)
      .map(({ at }) => ({ sent: effect.at, at, until: Infinity }))

  const writesOf = (effect: LineOf<"effect">) => [...claimsOf(effect), ...confirmsOf(effect)]

  const dataLostBetween = (a: Write, b: Write) =>
    faults.some(
      (fault) =>
        fault.kind === "dataLoss" && overlap(fault, { from: Math.min(a.sent, b.sent), to: Math.max(a.at, b.at) })
    )

  const explain = (
    effect: LineOf<"effect">,
    rivals: Array<LineOf<"effect">>
  ): { cause: Cause } | { problem: string } => {
    const claims = claimsOf(effect)
    const [first, last] = [claims[0], claims.at(-1)]
    if (first === undefined || last === undefined) return { problem: "ran without a claim" }

    const pairs = Arrays.cartesian(writesOf(effect), rivals.flatMap(writesOf)).filter(([a, b]) => collide(a, b))
    if (pairs.length > 0 && !pairs.some(([a, b]) => dataLostBetween(a, b))) {
      return {
        problem: confirmsOf(effect).length > 0 ? "was confirmed, yet repeated" : "was repeated under a live claim"
      }
    }
    if (pairs.length > 0) return { cause: "lostWrite" }

    const held = { from: first.sent, to: last.until }
    const [cause] = faults
      .filter((fault) => (fault.victim ?? effect.by) === effect.by && overlap(fault, held))
      .flatMap((fault) => lapseCauses[fault.kind] ?? [])
    if (cause !== undefined) return { cause }
    // A renewal has two thirds of a lifetime to get through, and the shortest stalls are not written down.
    const own = stalls.filter(({ by }) => by === effect.by).map(({ at, from }) => ({ from, to: at }))
    const stalled = claims.some(({ sent, until }) => covered(own, { from: sent, to: until }) >= (until - sent) / 3)
    return stalled ? { cause: "stalled" } : { problem: "let its claim lapse with nothing in its way" }
  }

  const violations: Array<string> = []
  const repeats: Partial<Record<Cause, number>> = {}
  for (const id of new Set([...ids, ...Object.keys(effects), ...Object.keys(acks)])) {
    const runs = effects[id] ?? []
    const counted = acks[id]?.at(-1)?.run
    if (counted === undefined) violations.push(`${id} was never acked`)
    for (const { at, run } of acks[id] ?? []) {
      if (!only(history[run]!, "finished").some((line) => line.id === id && line.at <= at)) {
        violations.push(`${id} was acked before run ${run} had handled it`)
      }
    }
    if (new Set(runs.map(({ run }) => run)).size < runs.length) violations.push(`${id} ran twice under one claim`)
    for (const effect of runs.length > 1 ? runs.filter(({ run }) => run !== counted) : []) {
      const verdict = explain(
        effect,
        runs.filter((rival) => rival !== effect)
      )
      if ("cause" in verdict) repeats[verdict.cause] = (repeats[verdict.cause] ?? 0) + 1
      else violations.push(`${id}: run ${effect.run} ${verdict.problem}`)
    }
  }
  return { violations, repeats }
}

/** For each fault, how many of its victims' handlers had begun and not finished when it struck. */
export const struckHandlers = (lines: ReadonlyArray<Line>): Array<number> => {
  const running = new Map<string, string>()
  const counts: Array<number> = []
  const dead = new Set<string | undefined>()
  for (const line of lines) {
    if (line.type === "effect") running.set(`${line.by} ${line.id}`, line.by)
    if (line.type === "finished" || line.type === "nack") running.delete(`${line.by} ${line.id}`)
    if (line.type !== "fault") continue
    counts.push([...running.values()].filter((by) => !dead.has(by) && (line.victim ?? by) === by).length)
    if (line.kind === "kill") dead.add(line.victim)
  }
  return counts
}
