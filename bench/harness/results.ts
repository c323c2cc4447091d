import { existsSync, readFileSync, writeFileSync } from "node:fs"
import type { Comparison, Role } from "./scenario.js"

/** One contestant in one row: the median of the rounds, and their extremes. */
export interface Figure {
  readonly median: number
  readonly min: number
  readonly max: number
  /** Microseconds: the median of the rounds' percentiles. */
  readonly p50?: number | undefined
  readonly p99?: number | undefined
}

export interface Standing {
  readonly name: string
  readonly role: Role
  /** By row. Empty when void. */
  readonly figures: Readonly<Record<string, Figure>>
  /** Why the figures do not count. */
  readonly void?: string | undefined
}

export interface Result {
  readonly id: string
  readonly title: string
  readonly unit: "per second" | "bytes per key"
  readonly rows: ReadonlyArray<string>
  readonly standings: ReadonlyArray<Standing>
  readonly comparisons: ReadonlyArray<Comparison>
  readonly method: {
    readonly date: string
    readonly machine: string
    readonly servers: string
    readonly rounds: number
    readonly seconds: number
  }
}

/** One comparison in one row. A side that is void or was not run leaves its fields undefined. */
export interface Verdict {
  readonly result: Result
  readonly row: string
  readonly of: string
  readonly ours: Figure | undefined
  readonly against: Standing | undefined
  readonly theirs: Figure | undefined
  readonly floor: Figure | undefined
  readonly ratio: number | undefined
  readonly target: number | undefined
  readonly met: boolean | undefined
}

export const median = (values: ReadonlyArray<number>): number => {
  const sorted = values.toSorted((a, b) => a - b)
  return ((sorted[(sorted.length - 1) >> 1] ?? NaN) + (sorted[sorted.length >> 1] ?? NaN)) / 2
}

/** The fastest or leanest peer. There is none if any peer is void, since that one might have been it. */
export const bestPeer = (result: Result, row: string): Standing | undefined => {
  const peers = result.standings.filter(({ role }) => role === "peer")
  if (peers.some((peer) => peer.void !== undefined)) return undefined
  const sorted = peers.toSorted((a, b) => (a.figures[row]?.median ?? 0) - (b.figures[row]?.median ?? 0))
  return sorted.at(result.unit === "per second" ? -1 : 0)
}

export const verdicts = (result: Result): Array<Verdict> => {
  const named = (name: string): Standing | undefined => result.standings.find((standing) => standing.name === name)
  return result.comparisons.flatMap((comparison) =>
    result.rows.map((row) => {
      const against = comparison.against === undefined ? bestPeer(result, row) : named(comparison.against)
      const ours = named(comparison.of)?.figures[row]
      const theirs = against?.figures[row]
      const floor = result.standings.find(({ role }) => role === "floor")?.figures[row]
      const ratio = ours && theirs && ours.median / theirs.median
      const target = comparison.targets?.[row]
      const met =
        ratio === undefined || target === undefined
          ? undefined
          : result.unit === "per second"
            ? ratio >= target
            : ratio <= target
      return { result, row, of: comparison.of, ours, against, theirs, floor, ratio, target, met }
    })
  )
}

export const readResults = (file: string): Array<Result> => JSON.parse(readFileSync(file, "utf8"))

export const writeResults = (file: string, results: ReadonlyArray<Result>): void =>
  writeFileSync(file, `${JSON.stringify(results, null, 2)}\n`)

/** Replaces these scenarios in a file and keeps its others, in the order of `ids`. */
export const mergeResults = (file: string, results: ReadonlyArray<Result>, ids: ReadonlyArray<string>): void => {
  const known = [...results, ...(existsSync(file) ? readResults(file) : [])]
  writeResults(
    file,
    ids.flatMap((id) => known.find((result) => result.id === id) ?? [])
  )
}
