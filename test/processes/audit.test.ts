import { describe, expect, it } from "vitest"
import { audit, struckHandlers } from "./audit.js"
import type { FaultKind, Line } from "./ledger.js"

// In these ledgers there is one message, claims last a second, and each run is named after its worker.
const id = "m"
const claim = (by: string, at: number): Line => ({ type: "claimed", run: by, sent: at - 1, ttl: 1000, by, at })
const begin = (by: string, at: number): Array<Line> => [claim(by, at), { type: "effect", id, run: by, by, at }]
const finish = (by: string, at: number): Line => ({ type: "finished", id, run: by, by, at })
const ack = (by: string, at: number, run = by): Line => ({ type: "ack", id, run, replayed: run !== by, by, at })
const handle = (by: string, at: number): Array<Line> => [
  ...begin(by, at),
  finish(by, at + 1),
  { type: "confirmed", run: by, by, at: at + 2 },
  ack(by, at + 3)
]
const fault = (kind: FaultKind, at: number, victim?: string): Line => ({ type: "fault", kind, victim, by: "test", at })
const healed = (at: number): Line => ({ type: "healed", by: "test", at })
const stall = (by: string, from: number, at: number): Line => ({ type: "stall", from, by, at })

type Case = [name: string, lines: Array<Line | Array<Line>>, expected: string]

describe("the ledger's audit", () => {
  it.each<Case>([
    ["a kill", [begin("a", 0), fault("kill", 5, "a"), handle("b", 1100)], "killed"],
    ["a freeze", [begin("a", 0), fault("freeze", 5, "a"), handle("b", 1100), healed(1200)], "frozen"],
    ["an outage", [begin("a", 0), fault("outage", 5), healed(1050), handle("b", 1100)], "outage"],
    ["a measured stall", [begin("a", 0), handle("b", 1100), stall("a", 5, 1200)], "stalled"],
    ["a lost confirm", [handle("a", 0), fault("dataLoss", 10), healed(20), handle("b", 5000)], "lostWrite"],
    ["a lost claim", [begin("a", 0), fault("dataLoss", 10), healed(20), handle("b", 30)], "lostWrite"]
  ])("accounts for a repeat after %s", (_, lines, cause) => {
    expect(audit(lines.flat(), [id])).toEqual({ violations: [], repeats: { [cause]: 1 } })
  })

  it.each<Case>([
    ["a message that nobody acked", [], "never acked"],
    ["an ack while the work is in flight", [begin("a", 0), ack("b", 1, "a"), finish("a", 2)], "acked before"],
    ["two holders at once", [begin("a", 0), handle("b", 0)], "under a live claim"],
    ["two runs under one claim", [begin("a", 0), handle("a", 5)], "twice under one claim"],
    ["a run without a claim", [begin("a", 0).slice(1), handle("b", 5000)], "without a claim"],
    ["an early takeover from a killed worker", [begin("a", 0), fault("kill", 5, "a"), handle("b", 500)], "live claim"],
    ["an early takeover in an outage", [begin("a", 0), fault("outage", 5), healed(50), handle("b", 60)], "live claim"],
    [
      "a takeover of a renewed claim",
      [begin("a", 0), claim("a", 900), fault("kill", 950, "a"), handle("b", 1100)],
      "live claim"
    ],
    [
      "a repeat of a killed worker's confirmed run",
      [handle("a", 0), fault("kill", 5, "a"), handle("b", 5000)],
      "yet repeated"
    ],
    [
      "a repeat of a run that another worker had replayed",
      [begin("a", 0), finish("a", 1), fault("kill", 2, "a"), ack("c", 10, "a"), handle("b", 5000)],
      "yet repeated"
    ],
    [
      "a confirm that went missing after the data loss was over",
      [fault("dataLoss", 0), healed(10), handle("a", 20), handle("b", 5000)],
      "yet repeated"
    ],
    ["a lapse with no fault", [begin("a", 0), handle("b", 1100)], "nothing in its way"],
    [
      "a lapse with brief stalls",
      [begin("a", 0), stall("a", 5, 250), stall("a", 9, 260), handle("b", 1100)],
      "nothing in"
    ],
    [
      "a lapse while another worker was killed",
      [begin("a", 0), fault("kill", 5, "c"), handle("b", 1100)],
      "nothing in"
    ],
    ["a lapse after the outage", [fault("outage", 0), healed(10), begin("a", 20), handle("b", 1100)], "nothing in"]
  ])("refuses %s", (_, lines, problem) => {
    expect(audit(lines.flat(), [id]).violations).toEqual([expect.stringContaining(problem)])
  })

  it("counts only the handlers that a fault caught running", () => {
    const lines = [
      handle("a", 0),
      fault("outage", 5),
      begin("b", 6),
      fault("freeze", 7, "a"),
      fault("kill", 8, "b"),
      fault("outage", 9)
    ]
    expect(struckHandlers(lines.flat())).toEqual([0, 0, 1, 0])
  })
})
