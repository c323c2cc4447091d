import { join, relative } from "node:path"
import { parseArgs } from "node:util"
import { contest } from "./harness/contest.js"
import { details, summary } from "./harness/report.js"
import type { Result } from "./harness/results.js"
import { mergeResults, writeResults } from "./harness/results.js"
import type { Scenario } from "./harness/scenario.js"
import { benchDirectory, build, installPeers } from "./harness/setup.js"
import type { StartStore, Store } from "./harness/stores.js"
import { scenarios } from "./scenarios/index.js"

const usage = `Usage: npm run bench -- [filter...] [options]

A filter picks the scenarios whose id contains it: "target", "wide", "redis", "target/guard/postgres-64".

  --list          Print the ids and stop
  --only <text>   Run only the contestants whose name or role contains this; repeatable
  --rounds <n>    Rounds after the warm-up (5 for target/, 3 for wide/)
  --seconds <s>   Length of each phase of a round (0.3 for target/, 0.25 for wide/)
  --quick         One short round on small stores: shows that everything runs, not how fast
  --profile       One round of 2 s, ours alone, writing a .cpuprofile for each phase
  --out <name>    Build and write under bench/dist/<name> (default "run")
  --save          Merge the results into bench/results.json, which bench/chart.ts draws`

const refuse = (message: string): never => {
  console.error(`${message}\n\n${usage}`)
  process.exit(2)
}

const parse = () => {
  const [flag, text] = [{ type: "boolean" }, { type: "string" }] as const
  const switches = { list: flag, quick: flag, profile: flag, save: flag, help: flag }
  const options = { ...switches, rounds: text, seconds: text, out: text, only: { ...text, multiple: true } } as const
  try {
    return parseArgs({ allowPositionals: true, options })
  } catch (error) {
    return refuse((error as Error).message)
  }
}

const { values: flags, positionals: filters } = parse()

const positive = (name: "rounds" | "seconds"): number | undefined => {
  if (flags[name] === undefined) return undefined
  const value = Number(flags[name])
  const valid = value > 0 && (name === "rounds" ? Number.isInteger(value) : Number.isFinite(value))
  return valid ? value : refuse(`--${name} cannot be "${flags[name]}".`)
}

const [rounds, seconds] = [positive("rounds"), positive("seconds")]
const only = flags.only ?? (flags.profile ? ["ours"] : [""])
const out = flags.out ?? "run"
if (!/^\w[\w-]*$/.test(out)) refuse(`--out takes a plain name, not "${out}".`)
if (flags.save && (flags.quick || flags.profile || flags.only)) {
  refuse("--save keeps whole measurements: drop --quick, --profile and --only.")
}

const paceOf = ({ id }: Scenario): { rounds: number; seconds: number } => {
  if (flags.quick) return { rounds: 1, seconds: 0.1 }
  if (flags.profile) return { rounds: 1, seconds: 2 }
  return id.startsWith("target/") ? { rounds: 5, seconds: 0.3 } : { rounds: 3, seconds: 0.25 }
}

const chosen = scenarios
  .filter(({ id }) => filters.length === 0 || filters.some((filter) => id.includes(filter)))
  .map((scenario) => ({
    ...scenario,
    entries: scenario.entries.filter(({ name, role }) => only.some((text) => `${name} ${role}`.includes(text)))
  }))
  .filter(({ entries }) => entries.length > 0)
if (chosen.length === 0) refuse("Nothing matches. --list prints the scenarios.")
if (flags.help || flags.list) {
  console.log(flags.help ? usage : chosen.map(({ id, title }) => `${id.padEnd(36)}${title}`).join("\n"))
  process.exit()
}

const directory = join(benchDirectory, "dist", out)
installPeers()
const worker = build(directory)

const running = new Map<StartStore, Store>()

const storeOf = async (start: StartStore): Promise<Store> => {
  const store = running.get(start) ?? (await start())
  running.set(start, store)
  return store
}

const stopStoresExcept = async (remaining: ReadonlyArray<Scenario>): Promise<void> => {
  const needed = remaining.flatMap(({ store, entries }) => entries.map((entry) => entry.store ?? store))
  for (const [start, store] of running) {
    // What one scenario left behind must not be vacuumed or saved during the next.
    if (needed.includes(start)) await store.empty()
    else if (running.delete(start)) await store.stop()
  }
}

const results: Array<Result> = []
const resultsFile = join(directory, "results.json")
try {
  for (const [index, scenario] of chosen.entries()) {
    const label = `[${index + 1}/${chosen.length}, ${Math.round(process.uptime())} s] ${scenario.id}`
    const show = (line: string): unknown => process.stderr.isTTY && process.stderr.write(`\r\x1b[K${line}`)
    if (!process.stderr.isTTY) console.error(label)
    const pace = paceOf(scenario)
    const result = await contest(scenario, {
      worker,
      rounds: rounds ?? pace.rounds,
      seconds: seconds ?? pace.seconds,
      quick: flags.quick ?? false,
      profiles: flags.profile ? directory : undefined,
      storeOf,
      progress: (step) => show(`${label} ${step}`.slice(0, process.stderr.columns - 1))
    })
    show("")
    console.log(`${details(result)}\n`)
    results.push(result)
    writeResults(resultsFile, results)
    if (flags.save) {
      const ids = scenarios.map(({ id }) => id)
      mergeResults(join(benchDirectory, "results.json"), [result], ids)
    }
    await stopStoresExcept(chosen.slice(index + 1))
  }
} finally {
  await stopStoresExcept([])
}

console.log(summary(results))
const written = flags.profile ? "Results and profiles are" : "Results are"
console.error(`\n${written} in ${relative(process.cwd(), directory)}. Took ${Math.round(process.uptime())} s.`)
if (results.some(({ standings }) => standings.some((standing) => standing.void !== undefined))) process.exitCode = 1
