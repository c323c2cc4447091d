import { Effect } from "effect"
import { execFile } from "node:child_process"
import { promisify } from "node:util"
import { describe, expect, it } from "vitest"
import { makePartners, type Troubles } from "../../examples/saga/partners.js"
import { onTimer, Partners, type Timer } from "../../examples/saga/saga.js"
import { storages } from "../support/storages.js"

const roundOneUndone = [
  "reserved order-1: reservation-1",
  "charged order-1: payment-2",
  "refunded payment-2",
  "unreserved reservation-1"
]
const roundTwo = ["reserved order-1: reservation-3", "charged order-1: payment-4", "shipped order-1: parcel-5"]

describe.each(storages)("the saga on $name", ({ fresh }) => {
  /** Fires each timer three times at once, and all of them again at the end. */
  const run = (troubles: Troubles) =>
    Effect.gen(function* () {
      const deeds: Array<string> = []
      const timers: Array<Timer> = [{ orderId: "order-1", round: 1 }]
      const fire = (timer: Timer) => Effect.retry(onTimer(timer), { times: 5 })
      const results = yield* Effect.gen(function* () {
        for (const timer of timers) yield* Effect.replicateEffect(fire(timer), 3, { concurrency: 3 })
        return yield* Effect.forEach([...timers], fire)
      }).pipe(
        Effect.provideService(
          Partners,
          makePartners(troubles, (deed) => void deeds.push(deed), timers)
        ),
        Effect.provide((yield* fresh)({ timeout: "60 seconds" }))
      )
      return { deeds, results }
    }).pipe(Effect.scoped, Effect.runPromise)

  it("does each thing once, whichever of its eight calls loses its reply", async () => {
    for (let call = 1; call <= 8; call++) {
      expect(await run({ lostReplies: [call], refusals: 1 })).toEqual({
        deeds: [...roundOneUndone, ...roundTwo],
        results: ["compensated", "shipped as parcel-5"]
      })
    }
  })

  it("gives up after three rounds, with every charge refunded", async () => {
    const { deeds, results } = await run({ lostReplies: [], refusals: Infinity })
    expect(results).toEqual(["compensated", "compensated", "given up"])
    const verbs = deeds.map((deed) => deed.split(" ")[0])
    expect(verbs).toEqual(results.flatMap(() => ["reserved", "charged", "refunded", "unreserved"]))
  })
})

it("the saga example prints each deed once", async () => {
  const { stdout } = await promisify(execFile)(process.execPath, ["--import", "tsx", "examples/saga/main.ts"])
  expect(stdout.match(/(?<=^ {2})\w.*/gm)).toEqual([...roundOneUndone, ...roundTwo])
  expect(stdout.match(/(?<==> )\w+/g)).toEqual(["TimedOut", "compensated", "shipped", "compensated", "shipped"])
})
