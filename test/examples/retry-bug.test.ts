import { execFile } from "node:child_process"
import { promisify } from "node:util"
import { expect, it } from "vitest"

it("catches the handler that makes a new idempotency key in each run, and passes the fixed one", async () => {
  const { stdout } = await promisify(execFile)(process.execPath, ["--import", "tsx", "examples/retry-bug/main.ts"])
  expect(stdout).toMatch(/^The buggy handler fails: "charge o-\d" took effect 2 times\nIts idempotency key changed/)
  expect(stdout.match(/\* charge o-\d \(key /g)!.length).toBeGreaterThanOrEqual(2)
  expect(stdout).toContain("pass seed: 1\n")
  expect(stdout).toMatch(/The fixed handler passes\.\n$/)
})
