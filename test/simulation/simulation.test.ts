import { expect, it } from "vitest"
import { explain, explore, timeline } from "./explore.js"
import { scenarioOf } from "./scenario.js"
import { simulate } from "./simulate.js"

it("keeps the promise in 1,000 schedules, which reach every rare branch", { timeout: 600_000 }, async () => {
  const { failures, missed } = await explore(1, 1000)
  const [first] = failures
  if (first !== undefined) expect.fail(await explain(first.seed, first.rule))
  expect(missed).toEqual([])
})

it("gives one timeline for one seed", async () => {
  const timelines = new Set<string>()
  for (let seed = 1; seed <= 40; seed++) {
    const first = timeline(await simulate(scenarioOf(seed)))
    expect(timeline(await simulate(scenarioOf(seed)))).toBe(first)
    timelines.add(first)
  }
  expect(timelines.size).toBeGreaterThan(30)
})
