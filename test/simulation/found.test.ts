import type { Delivery } from "effect-idempotency/testing"
import { expect, it } from "vitest"
import { check, explore, timeline } from "./explore.js"
import type { Limits, Scenario } from "./scenario.js"

const scenario = (limits: Partial<Limits>, deliveries: Array<Delivery>, rest: Partial<Scenario> = {}): Scenario => ({
  tier: "withIdempotency",
  limits: { claimTtl: 3000, retention: Infinity, wait: 100, grace: 500, maxRun: 12_000, timeout: 5000, ...limits },
  batching: undefined,
  messages: [{ id: "a", amount: 1 }],
  scripts: [],
  schedule: { deliveries },
  ...rest
})

/** Each of these once broke a rule. */
const found: Record<string, Scenario> = {
  "no handler starts when both answers to its claim came too late": scenario({ claimTtl: 900 }, [
    {
      message: 0,
      storageFaults: [
        { _tag: "SlowReply", duration: "500 millis" },
        { _tag: "SlowReply", duration: "2 seconds" }
      ]
    },
    { message: 0, worker: 1, after: "1500 millis" }
  ]),
  "a worker stops replaying its unconfirmed result once it hears that another run won": scenario({}, [
    {
      message: 0,
      storageFaults: [
        undefined,
        { _tag: "Partition", duration: "10 seconds" },
        { _tag: "Outage", duration: "11 seconds" }
      ]
    },
    { message: 0, worker: 1, after: "100 millis" },
    { message: 0, after: "12 seconds" }
  ]),
  "a renewal that lands after a short retention leaves no claim behind": scenario({ retention: 200 }, [
    { message: 0, storageFaults: [undefined, { _tag: "SlowReply", duration: "1100 millis" }] }
  ]),
  "grace ends on time after a slow claim": scenario(
    {},
    [
      {
        message: 0,
        fault: { _tag: "Interrupt", step: 1, delay: "1 millis" },
        storageFaults: [{ _tag: "Delay", duration: "1 second" }]
      }
    ],
    { scripts: [{ takes: 0, ends: "hang", stubborn: false }] }
  ),
  "renewal starts on time after a slow claim": scenario(
    { claimTtl: 900 },
    [
      {
        message: 0,
        storageFaults: [
          { _tag: "Delay", duration: "460 millis" },
          { _tag: "SlowReply", duration: "650 millis" }
        ]
      }
    ],
    { scripts: [{ takes: 7000, ends: "succeed", stubborn: false }] }
  ),
  "a scoped claim is released only once the work that is forked in its Scope has stopped": scenario(
    {},
    [
      { message: 0, fault: { _tag: "Interrupt", step: 1, delay: "1 second" } },
      { message: 0, worker: 1, after: "1100 millis" }
    ],
    { tier: "claim", scripts: [{ takes: 2500, ends: "succeed", stubborn: true }] }
  )
}

it.each(Object.entries(found))("%s", async (_, scenario) => {
  const { breaches, facts } = await check(scenario)
  expect(breaches, timeline(facts.history)).toEqual([])
})

it("a slow grant is released when its check meets a lock", async () =>
  expect((await explore(978488089, 1)).failures).toEqual([]))

it.each([
  ["waits in a line that moves", 978489307],
  ["shares the read of a duplicate that leaves", 978481782]
])("a call's timeout does not count the time for which it %s", async (_, seed) =>
  expect((await explore(seed, 1)).failures).toEqual([])
)
