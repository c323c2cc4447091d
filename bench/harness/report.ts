import type { Result, Verdict } from "./results.js"
import { bestPeer, verdicts } from "./results.js"

const threeDigits = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 })

export const formatNumber = (value: number | undefined): string =>
  value === undefined ? "" : threeDigits.format(value)

export const formatRatio = (ratio: number | undefined): string => (ratio === undefined ? "" : `${ratio.toFixed(2)}x`)

const formatMicros = (micros: number | undefined): string =>
  micros === undefined ? "" : micros < 1000 ? `${formatNumber(micros)} µs` : `${formatNumber(micros / 1000)} ms`

const rowNames: Readonly<Record<string, string>> = { first: "first runs", duplicate: "duplicates" }

export const formatRow = (row: string): string => rowNames[row] ?? row

const table = (header: ReadonlyArray<string>, rows: ReadonlyArray<ReadonlyArray<string>>): string => {
  const widths = header.map((title, column) => Math.max(title.length, ...rows.map((row) => row[column]?.length ?? 0)))
  return [header, widths.map((width) => "-".repeat(width)), ...rows]
    .map((row) => `| ${widths.map((width, column) => (row[column] ?? "").padEnd(width)).join(" | ")} |`)
    .join("\n")
}

const formatTarget = ({ result, target, met }: Verdict): string => {
  if (target === undefined) return ""
  const outcome = met === undefined ? "no figure" : met ? "met" : "MISSED"
  return `${result.unit === "per second" ? "≥" : "≤"} ${target}x: ${outcome}`
}

/** Every contestant of one scenario. */
export const details = (result: Result): string => {
  const rows = result.rows.flatMap((row) => {
    const best = bestPeer(result, row)?.figures[row]
    return result.standings.flatMap(({ name, role, figures }) => {
      const figure = figures[row]
      if (figure === undefined) return []
      const spread = `${formatNumber(figure.min)} to ${formatNumber(figure.max)}`
      const ratio = best && role !== "reference" ? figure.median / best.median : undefined
      const latencies = [figure.p50, figure.p99].map(formatMicros)
      return [[formatRow(row), name, role, formatNumber(figure.median), spread, ...latencies, formatRatio(ratio)]]
    })
  })
  return [
    `### ${result.title} (\`${result.id}\`)`,
    table(["Row", "Contestant", "Role", `Median, ${result.unit}`, "Spread", "p50", "p99", "To best peer"], rows),
    ...result.standings.flatMap((standing) => (standing.void ? `VOID, ${standing.name}: ${standing.void}` : []))
  ].join("\n\n")
}

/** One line for each comparison, with its target. */
export const summary = (results: ReadonlyArray<Result>): string => {
  const all = results.flatMap(verdicts)
  const rows = all.map((verdict) => [
    verdict.result.title + (verdict.result.comparisons.length > 1 ? `: ${verdict.of}` : ""),
    formatRow(verdict.row),
    formatNumber(verdict.ours?.median),
    formatMicros(verdict.ours?.p50),
    formatMicros(verdict.ours?.p99),
    verdict.against?.name ?? "",
    formatNumber(verdict.theirs?.median),
    formatNumber(verdict.floor?.median),
    formatRatio(verdict.ratio),
    formatTarget(verdict)
  ])
  const targets = all.filter(({ target }) => target !== undefined)
  return [
    "## Summary",
    table(["Work", "Row", "Ours", "p50", "p99", "Against", "Theirs", "Floor", "Ratio", "Target"], rows),
    `${targets.filter(({ met }) => met).length} of ${targets.length} targets met. Figures are per second, or bytes.`,
    [...new Set(results.flatMap(({ method }) => [method.machine, method.servers]))].filter(Boolean).join("; ")
  ].join("\n\n")
}
