import { fork } from "node:child_process"
import { once } from "node:events"
import { request } from "node:http"
import { connect } from "node:net"
import { fileURLToPath } from "node:url"
import { expect, it, onTestFinished } from "vitest"
import { largeBodies } from "./largeBodies.js"

// LOAD_SCALE=10 runs these at ten times the size, on the same heap.
const scale = Number(process.env.LOAD_SCALE ?? 1)
const tenMegabytes = 10_000_000

const startServer = async (...args: Array<string>) => {
  const child = fork(fileURLToPath(new URL("uploadServer.ts", import.meta.url)), args, {
    execArgv: ["--import", "tsx", "--max-old-space-size=384"]
  })
  onTestFinished(() => void child.kill("SIGKILL"))
  const [{ port }] = await once(child, "message")
  const report = async () => {
    child.send("report")
    return (await once(child, "message"))[0]
  }
  return { port, report, idle: await report() }
}

it("keeps stalled uploads within the application's MaxBodySize", async () => {
  const { idle, port, report } = await startServer("1024")
  const bytes = Buffer.alloc(tenMegabytes - 1)
  const statuses = new Set<string>()
  const stall = async (index: number) => {
    const socket = connect(port, "127.0.0.1")
    onTestFinished(() => void socket.destroy())
    socket.once("data", (reply) => statuses.add(String(reply).split(" ")[1]!))
    const length =
      index % 2 === 0
        ? `Content-Length: ${tenMegabytes}\r\n\r\n`
        : `Transfer-Encoding: chunked\r\n\r\n${tenMegabytes.toString(16)}\r\n`
    socket.write(`POST / HTTP/1.1\r\nHost: test\r\nIdempotency-Key: ${index}\r\n${length}`)
    await new Promise((resolve) => socket.on("error", resolve).write(bytes, resolve))
  }
  await Promise.all(Array.from({ length: 100 * scale }, (_, index) => stall(index)))
  const { busy, peakMegabytes, runs } = await report()
  const grown = peakMegabytes - idle.peakMegabytes
  console.log(`${100 * scale} stalled uploads: ${grown.toFixed()} MB more, ${busy.toFixed()} ms of work`)
  expect(grown).toBeLessThan(300)
  expect([[...statuses], runs]).toEqual([["413"], 0])
})

const post = (port: number, key: string, type: string, body: Buffer) =>
  new Promise((resolve, reject) => {
    const headers = { "idempotency-key": key, "content-type": type }
    request({ host: "127.0.0.1", port, method: "POST", headers, agent: false }, (response) =>
      resolve(response.resume().statusCode)
    )
      .on("error", reject)
      .end(body)
  })

it("keeps the event loop turning while it fingerprints 10 MB bodies of every shape", async () => {
  const { idle, port, report } = await startServer()
  const count = 4 * scale
  const turns = {}
  const lines = []
  let grown = 0
  for (const [shape, [type, make]] of Object.entries(largeBodies)) {
    const body = Buffer.from(make(tenMegabytes))
    const statuses = await Promise.all(
      Array.from({ length: count }, (_, at) => post(port, `${shape} ${at}`, type, body))
    )
    const { busy, longestTurn, peakMegabytes, runs } = await report()
    expect([[...new Set(statuses)], runs], shape).toEqual([[201], count])
    turns[shape] = longestTurn
    grown = peakMegabytes - idle.peakMegabytes
    lines.push(`${shape}: longest turn ${longestTurn.toFixed()} ms, ${busy.toFixed()} ms of work`)
  }
  console.log(`${count} bodies at once, ${grown.toFixed()} MB more at most\n${lines.join("\n")}`)
  // A turn also holds garbage collection and the reading of every upload, so the bound is well above one slice.
  for (const shape in turns) expect(turns[shape], shape).toBeLessThan(250 + 10 * count)
  expect(grown).toBeLessThan(600 + 30 * count)
})
