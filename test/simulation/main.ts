// npm run simulate -- [count] [first seed]
import { randomInt } from "node:crypto"
import { explain, explore } from "./explore.js"

const [count = 10_000, firstSeed = randomInt(1e9), ...extra] = process.argv.slice(2).map(Number)
if (!Number.isSafeInteger(count) || count < 1 || !Number.isSafeInteger(firstSeed) || extra.length > 0) {
  console.error("Usage: npm run simulate -- [how many schedules] [first seed], both whole numbers")
  process.exit(2)
}

// The guard's errors are expected here, by the million, and their stacks are never read.
Error.stackTraceLimit = 0

// Fewer schedules than this can miss a rare branch by chance.
const enoughForEveryBranch = 2000

console.log(`Simulating ${count} schedules from seed ${firstSeed}`)
const { failures, missed, reached } = await explore(firstSeed, count, (done, failures) => {
  const last = failures.at(-1)
  if (last?.seed === firstSeed + done - 1) console.log(`Seed ${last.seed} breaks "${last.rule}"`)
  if (done % 2000 === 0) console.log(`${done} done`)
})
const { system, user } = process.cpuUsage()

for (const [name, times] of Object.entries(reached)) console.log(`${String(times).padStart(8)}  ${name}`)
for (const rule of new Set(failures.map((failure) => failure.rule))) {
  const seeds = failures.filter((failure) => failure.rule === rule).map(({ seed }) => seed)
  console.log(
    `\n${await explain(seeds[0]!, rule)}\n${seeds.length} seeds break this rule: ${seeds.slice(0, 10).join(", ")}`
  )
}
const isIncomplete = missed.length > 0 && count >= enoughForEveryBranch
if (isIncomplete) console.log(`\nNever reached: ${missed.join("; ")}`)
console.log(
  `\n${count - failures.length} of ${count} schedules passed, in ${((user + system) / 1e6).toFixed(1)} s of CPU`
)
process.exitCode = failures.length > 0 || isIncomplete ? 1 : 0
