import type { Order } from "./messages.js"

/** A row of some service's journal. */
export interface Entry {
  readonly orderId: number
  readonly entry: string
  readonly cents: number | null
}

/** What the three journals must say of an order, each exactly once. */
export const dueEntries = ({ address, cents, id }: Order): Array<Entry> => {
  const due = (entry: string, amount: number | null = null): Entry => ({ orderId: id, entry, cents: amount })
  const ending =
    address === "Atlantis"
      ? [due("undeliverable"), due("refunded", -cents), due("cancelled")]
      : [due("shipped"), due("completed")]
  return [due("placed"), due("charged", cents), ...ending]
}

const tally = (labels: ReadonlyArray<string>): Map<string, number> => {
  const counts = new Map<string, number>()
  for (const label of labels) counts.set(label, (counts.get(label) ?? 0) + 1)
  return counts
}

/** The entries of `these` that `those` do not account for. */
const beyond = (these: ReadonlyArray<Entry>, those: ReadonlyArray<Entry>): Array<string> => {
  const labelOf = ({ cents, entry, orderId }: Entry) => `order ${orderId} ${entry}${cents === null ? "" : ` ${cents}`}`
  const left = tally(those.map(labelOf))
  return these.map(labelOf).filter((label) => {
    const count = left.get(label) ?? 0
    left.set(label, count - 1)
    return count <= 0
  })
}

/** Compares the journals with the orders, entry by entry: in totals, a loss could hide a double. */
export const audit = (orders: ReadonlyArray<Order>, found: ReadonlyArray<Entry>) => {
  const due = orders.flatMap(dueEntries)
  const [lost, doubled] = [beyond(due, found), beyond(found, due)]
  const [dueCounts, foundCounts] = [due, found].map((entries) => tally(entries.map(({ entry }) => entry)))
  const takings = (entries: ReadonlyArray<Entry>) => entries.reduce((sum, { cents }) => sum + (cents ?? 0), 0) / 100
  const line = (label: string, ...cells: Array<string | number>) =>
    label.padEnd(14) + cells.map((cell) => String(cell).padStart(12)).join("")
  const balanced = lost.length === 0 && doubled.length === 0
  const report = [
    line("", "due", "found"),
    ...[...dueCounts!].map(([entry, count]) => line(entry, count, foundCounts!.get(entry) ?? 0)),
    line("takings", takings(due).toFixed(2), takings(found).toFixed(2)),
    "",
    ...lost.slice(0, 5).map((label) => `Lost: ${label}`),
    ...doubled.slice(0, 5).map((label) => `Doubled: ${label}`),
    `${lost.length} lost, ${doubled.length} doubled: the books ${balanced ? "balance" : "DO NOT balance"}.`
  ]
  return { balanced, lost, doubled, report: report.join("\n") }
}
