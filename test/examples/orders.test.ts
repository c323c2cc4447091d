import { describe, expect, it } from "vitest"
import { audit } from "../../examples/orders/books.js"

const orders = [
  { id: 1, cents: 500, address: "Lisbon" },
  { id: 2, cents: 500, address: "Atlantis" }
]
const entry = (orderId: number, entry: string, cents: number | null = null) => ({ orderId, entry, cents })
const journals = [
  entry(2, "charged", 500),
  entry(1, "charged", 500),
  entry(2, "refunded", -500),
  ...["placed", "shipped", "completed"].map((name) => entry(1, name)),
  ...["placed", "undeliverable", "cancelled"].map((name) => entry(2, name))
]

describe("the books of the orders example", () => {
  it("balance when every entry is there once", () => {
    const { balanced, report } = audit(orders, journals)
    expect(balanced).toBe(true)
    expect(report).toMatch(/takings +5\.00 +5\.00/)
  })

  it.each(journals)("miss neither the loss nor the doubling of $entry $orderId", (one) => {
    const without = journals.filter((other) => other !== one)
    const named = [expect.stringContaining(`order ${one.orderId} ${one.entry}`)]
    expect(audit(orders, without)).toMatchObject({ balanced: false, lost: named, doubled: [] })
    expect(audit(orders, [...journals, one])).toMatchObject({ balanced: false, lost: [], doubled: named })
  })

  it("see a loss and a double that cancel out in the totals", () => {
    const { balanced, report } = audit(orders, journals.with(0, journals[1]))
    expect(balanced).toBe(false)
    expect(report).toContain("Lost: order 2 charged 500\nDoubled: order 1 charged 500\n1 lost, 1 doubled")
  })

  it("see a wrong amount, and an order that nobody placed", () => {
    expect(audit(orders, journals.with(0, entry(2, "charged", 499))).balanced).toBe(false)
    expect(audit(orders, [...journals, entry(3, "shipped")]).balanced).toBe(false)
  })
})
