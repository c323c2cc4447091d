import { execFile } from "node:child_process"
import { expect, it, onTestFinished } from "vitest"

const run = (...flags: Array<string>) =>
  new Promise<{ code: number | null; output: string }>((resolve) => {
    const args = ["--import", "tsx", "examples/orders/main.ts", ...flags]
    const child = execFile(process.execPath, args, { maxBuffer: 1 << 28 }, (_, stdout, stderr) =>
      resolve({ code: child.exitCode, output: stdout + stderr })
    )
    onTestFinished(() => void child.kill("SIGKILL"))
  })

it("10,000 orders and at least 20 SIGKILLs end with nothing lost or doubled", { timeout: 1_800_000 }, async () => {
  const { code, output } = await run("--orders", "10000", "--kills", "21")
  expect(output).toContain("0 lost, 0 doubled: the books balance.")
  expect(code).toBe(0)
  expect(output).toMatch(/^charged +10000 +10000$/m)
  expect(output).toMatch(/^shipped +8750 +8750$/m)
  expect(output).toMatch(/^refunded +1250 +1250$/m)

  const victims = output.match(/(?<=SIGKILL \d+, the ).*/g)!
  expect(victims.length).toBeGreaterThanOrEqual(20)
  expect(new Set(victims).size).toBe(6)
  // Kills that fell on idle processes would leave nothing to redeliver.
  const [, messages, deliveries] = /(\d+) messages, (\d+) deliveries/.exec(output)!.map(Number)
  expect(deliveries).toBeGreaterThan(messages)
})

it("without the inbox the books do not balance, and the example fails", async () => {
  const { code, output } = await run("--orders", "40", "--kills", "1", "--no-inbox")
  expect(output).toMatch(/^0 lost, [1-9]\d* doubled: the books DO NOT balance\.$/m)
  expect(code).toBe(1)
})

it("a bad count is refused", async () => {
  expect(await run("--orders", "many")).toEqual({ code: 2, output: expect.stringContaining("--orders") })
})
