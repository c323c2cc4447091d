import { execFile } from "node:child_process"
import { promisify } from "node:util"
import { expect, inject, it } from "vitest"

const run = async (settings: object) => {
  const env = { ...process.env, REDIS_URL: "", DATABASE_URL: "", ...settings }
  return (await promisify(execFile)(process.execPath, ["--import", "tsx", "examples/demo/main.ts"], { env })).stdout
}

const rowOf = (output: string, label: string) => {
  const cells = output
    .split("\n")
    .find((line) => line.startsWith(label))!
    .slice(label.length)
  const [deliveries, paid, charges, extra] = cells.trim().split(/ +/).map(Number)
  return { deliveries, paid, charges, extra }
}

it.each([
  ["memory", {}, 1],
  // The second run meets the records of the first.
  ["Redis", { REDIS_URL: inject("redisUrl") }, 2],
  ["Postgres", { DATABASE_URL: inject("postgresUrl") }, 1]
])("the demo on %s charges each order once with the guard, and more often without", async (name, settings, runs) => {
  for (let round = 0; round < runs; round++) {
    const output = await run(settings)
    expect(output).toContain(`Storage: ${name}`)
    expect(rowOf(output, "no guard").extra).toBeGreaterThanOrEqual(40)
    for (const tier of ["queue tier", "event tier", "command tier"]) {
      const row = rowOf(output, tier)
      expect(row).toMatchObject({ paid: 20, charges: 20, extra: 0 })
      expect(row.deliveries).toBeGreaterThan(60)
    }
  }
})
