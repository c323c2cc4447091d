// LOAD_SCALE=10 runs these at ten times the size, on the same heap.
import { fork } from "node:child_process"
import { once } from "node:events"
import { request } from "node:http"
import { connect, type Socket } from "node:net"
import { expect, it, onTestFinished } from "vitest"
import { startPostgres, startRedis } from "../../../scripts/servers/index.js"
import { range } from "../../support/handlers.js"

const retries = 1000 * Number(process.env.LOAD_SCALE ?? 1)

const open = async (port: number) => {
  const socket = connect(port, "127.0.0.1")
  await once(socket, "connect")
  return socket
}

/** The status and the length of the body. */
const post = (socket: Socket, path: string, key: string) =>
  new Promise<string>((resolve, reject) => {
    const options = { method: "POST", path, headers: { "idempotency-key": key }, createConnection: () => socket }
    const sent = request(options, (response) => {
      let length = 0
      response.on("data", (chunk) => (length += chunk.length)).on("error", reject)
      response.on("end", () => resolve(`${response.statusCode} ${length}`))
    })
    sent.on("error", reject).end()
  })

it.each([
  { store: "Redis", start: startRedis, way: "text" },
  { store: "Redis", start: startRedis, way: "stream" },
  { store: "Postgres", start: startPostgres, way: "text" },
  { store: "Postgres", start: startPostgres, way: "stream" },
  { store: "Postgres", start: startPostgres, way: "transaction" }
])("a burst of retries replays 1 MB, while other users are served: $store, $way", async ({ start, store, way }) => {
  const { stop, url } = await start()
  const execArgv = ["--import=tsx", "--max-old-space-size=512"]
  const server = fork(new URL("replayServer.ts", import.meta.url), [url, way], { execArgv })
  onTestFinished(() => (server.kill("SIGKILL"), stop()))
  const [{ port }] = await once(server, "message")
  expect(await post(await open(port), "/large", "k")).toBe("200 1000000")

  // Connected beforehand, so that the requests do arrive together.
  const sockets: Array<Socket> = []
  for (const _ of range(retries * 1.1)) sockets.push(await open(port))
  const started = performance.now()
  const answers = await Promise.all(
    sockets.map((socket, i) => (i % 11 === 10 ? post(socket, "/small", `other-${i}`) : post(socket, "/large", "k")))
  )
  const seconds = Math.round((performance.now() - started) / 100) / 10
  expect(new Set(answers)).toEqual(new Set(["200 1000000", "200 2"]))

  server.send("report")
  const [{ residentMb, runs }] = await once(server, "message")
  console.log(store, way, JSON.stringify({ retries, seconds, residentMb }))
  expect(runs).toBe(1)
  expect(residentMb).toBeLessThan(900)
})
