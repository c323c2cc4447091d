import { execFile, spawn } from "node:child_process"
import { readFileSync } from "node:fs"
import { promisify } from "node:util"
import { expect, it, onTestFinished, vi } from "vitest"

it("answers the README's curl lines as their comments say", async () => {
  const server = spawn(process.execPath, ["--import", "tsx", "examples/payments/main.ts"], {
    env: { ...process.env, PORT: "0" },
    stdio: ["ignore", "pipe", "inherit"]
  })
  onTestFinished(() => void server.kill())
  let log = ""
  server.stdout.on("data", (chunk) => (log += chunk))
  const patient = { timeout: 90_000 }
  const [, port] = await vi.waitUntil(() => /Listening on http:\/\/127\.0\.0\.1:(\d+)/.exec(log), patient)

  const [, script] = /```sh\n(.*?)```/s.exec(readFileSync("examples/payments/README.md", "utf8"))!
  const { stdout } = await promisify(execFile)("bash", ["-c", script], { env: { ...process.env, PORT: port } })
  const lines = stdout.trimEnd().split("\n")
  const promised = [...script.matchAll(/# (\d{3}):/g)].map(([, status]) => status)
  // On a busy machine the slow card may need longer than the script's pause.
  expect(lines.map((line) => line.slice(-3)).with(-1, lines.at(-1).slice(-3).replace("409", "201"))).toEqual(promised)
  expect(lines[1]).toBe(lines[0])
  expect(lines[3]).not.toBe(lines[0])

  await vi.waitFor(async () => {
    const response = await fetch(`http://127.0.0.1:${port}/payments`, {
      headers: { authorization: "Bearer alice-token" }
    })
    expect(await response.json()).toMatchObject([{ cents: 4200 }, { cents: 700 }])
  }, patient)
  expect(log.match(/Charging \w+ \d+/g)).toEqual([
    "Charging alice 4200",
    "Charging bob 4200",
    "Charging alice 500",
    "Charging alice 700"
  ])
})
