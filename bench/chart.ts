// Usage: tsx bench/chart.ts [results.json] [chart.svg]
// Draws each speed target that has a peer: our rate beside the fastest peer's, each pair on its own scale.
import { existsSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { formatNumber, formatRatio, formatRow } from "./harness/report.js"
import type { Verdict } from "./harness/results.js"
import { readResults, verdicts } from "./harness/results.js"

const [
  input = join(import.meta.dirname, "results.json"),
  output = join(import.meta.dirname, "../docs/performance.svg")
] = process.argv.slice(2)

const refuse = (message: string): never => {
  console.error(`${message} Run "npm run bench -- target --save" first.`)
  process.exit(1)
}

if (!existsSync(input)) refuse(`There is no ${input}.`)
const drawn = readResults(input)
  .filter(({ unit }) => unit === "per second")
  .flatMap(verdicts)
  .filter(({ against, target, ratio }) => against?.role === "peer" && target !== undefined && ratio !== undefined)
if (drawn.length === 0) refuse(`${input} has no target with a figure for both us and a peer.`)

const layout = { width: 900, top: 92, rowHeight: 44, barsLeft: 310, barsWidth: 290, barHeight: 14, margin: 20 }
const colours = { ours: "#2563eb", peer: "#9ca3af", text: "#111827", faint: "#4b5563" }
const height = layout.top + drawn.length * layout.rowHeight + 28

const escape = (text: string): string => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`)

const text = (x: number, y: number, content: string, attributes: string = ""): string =>
  `<text x="${x}" y="${y}" ${attributes}>${escape(content)}</text>`

const faint = `fill="${colours.faint}" font-size="12"`

const bar = (x: number, y: number, width: number, colour: string, label: string): string =>
  `<rect x="${x}" y="${y}" width="${width}" height="${layout.barHeight}" rx="2" fill="${colour}"/>` +
  text(x + width + 6, y + 11, label, faint)

const row = ({ result, row, ours, theirs, against, ratio }: Verdict, index: number): string => {
  const y = layout.top + index * layout.rowHeight
  const [ourRate, peerRate] = [ours?.median ?? 0, theirs?.median ?? 0]
  const widthOf = (rate: number): number => Math.round((rate / Math.max(ourRate, peerRate)) * layout.barsWidth)
  const peerLabel = `${formatNumber(peerRate)}  ${against?.name}`
  return [
    text(layout.margin, y + 12, result.title),
    text(layout.margin, y + 28, result.rows.length > 1 ? formatRow(row) : "messages", faint),
    text(layout.barsLeft - 12, y + 20, formatRatio(ratio), 'text-anchor="end" font-weight="bold"'),
    bar(layout.barsLeft, y, widthOf(ourRate), colours.ours, formatNumber(ourRate)),
    bar(layout.barsLeft, y + layout.barHeight + 2, widthOf(peerRate), colours.peer, peerLabel)
  ].join("\n")
}

const title = "Calls per second, against the fastest peer"
const machines = new Set(drawn.map(({ result }) => result.method.machine))

writeFileSync(
  output,
  `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${layout.width} ${height}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="${colours.text}">
<title>${title}</title>
<rect width="${layout.width}" height="${height}" fill="#fff"/>
${text(layout.margin, 32, title, 'font-size="17" font-weight="bold"')}
${text(layout.margin, 52, "Medians. Longer is faster, and each pair has its own scale.", faint)}
${bar(layout.barsLeft, 64, layout.barHeight, colours.ours, "effect-idempotency")}
${bar(layout.barsLeft + 160, 64, layout.barHeight, colours.peer, "fastest peer")}
${drawn.map(row).join("\n")}
${text(layout.margin, height - 14, [...machines].join("; "), faint)}
</svg>
`
)
console.log(`Drew ${drawn.length} comparisons in ${output}`)
