import { FastCheck as fc } from "effect"
import { setImmediate } from "node:timers/promises"
import { inspect } from "node:util"
import { timelineOf } from "../../src/testing/cluster/timeline.js"
import { branches } from "./branches.js"
import { Facts } from "./Facts.js"
import { breachesOf } from "./rules.js"
import { type Scenario, scenarioOf, scenarios } from "./scenario.js"
import { type History, simulate, type Subject } from "./simulate.js"

export const timeline = ({ events, scenario }: History) =>
  timelineOf(events, (index) => `message ${index} ${JSON.stringify(scenario.messages[index])}`)

export const check = async (scenario: Scenario, subject?: Subject) => {
  const facts = new Facts(await simulate(scenario, subject))
  return { facts, breaches: breachesOf(facts) }
}

/** Shrinks a failing seed's scenario, and tells its story. */
export const explain = async (seed: number, rule: string) => {
  const passes = async (scenario: Scenario) => (await check(scenario)).breaches.every((breach) => breach.rule !== rule)
  const { counterexample } = await fc.check(fc.asyncProperty(scenarios, passes), { seed, numRuns: 1, unbiased: true })
  const scenario = counterexample![0]
  const { breaches, facts } = await check(scenario)
  return [
    ...breaches.map((breach) => `Seed ${seed} breaks "${breach.rule}": ${breach.text}`),
    timeline(facts.history),
    inspect(structuredClone(scenario), { depth: null, breakLength: Infinity, compact: true })
  ].join("\n")
}

interface Failure {
  readonly seed: number
  readonly rule: string
}

/** Checks the scenarios of consecutive seeds, and counts those that reach each rare branch. */
export const explore = async (
  firstSeed: number,
  count: number,
  onProgress?: (done: number, failures: ReadonlyArray<Failure>) => void
) => {
  const reached = Object.fromEntries(Object.keys(branches).map((name) => [name, 0]))
  const failures: Array<Failure> = []
  for (let done = 0; done < count; done++) {
    const seed = firstSeed + done
    const { breaches, facts } = await check(scenarioOf(seed))
    if (breaches.length > 0) failures.push({ seed, rule: breaches[0]!.rule })
    for (const name in branches) if (branches[name]!(facts)) reached[name]!++
    if (done % 100 === 99) await setImmediate()
    onProgress?.(done + 1, failures)
  }
  return { failures, reached, missed: Object.keys(reached).filter((name) => reached[name] === 0) }
}
