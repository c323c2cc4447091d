import { FetchHttpClient, HttpBody, HttpClient } from "@effect/platform"
import { Effect, Random } from "effect"
import * as HttpTier from "effect-idempotency/http"
import { fork } from "node:child_process"
import { once } from "node:events"
import { createServer, request } from "node:http"
import { buffer } from "node:stream/consumers"
import { fileURLToPath } from "node:url"
import { expect, it, onTestFinished, vi } from "vitest"
import { startPostgres, startRedis } from "../../../scripts/servers/index.js"

const payments = 1000

const startServer = async (url: string) => {
  const child = fork(fileURLToPath(new URL("serverProcess.ts", import.meta.url)), [url], {
    execArgv: ["--import", "tsx"]
  })
  onTestFinished(() => void child.kill("SIGKILL"))
  const [{ port }] = await once(child, "message")
  const charges: Array<{ order: number; id: string }> = []
  child.on("message", (charge) => charges.push(charge))
  return { port, charges }
}

/** Sends each request to either server, and loses three responses in ten: mid-handler, whole, or halfway through. */
const startLossyProxy = async (ports: Array<number>) => {
  const random = Random.make("lossy")
  const pick = (count: number) => Effect.runSync(random.nextIntBetween(0, count))
  const seen = { hungUp: 0, dropped: 0, cut: 0, inFlight: 0, replayed: 0 }
  const proxy = createServer((incoming, outgoing) => {
    const fate = ["hungUp", "dropped", "cut"][pick(10)]
    const { headers, method, url: path } = incoming
    const upstream = request({ host: "127.0.0.1", port: ports[pick(ports.length)], method, path, headers })
    const lose = () => {
      seen[fate]++
      outgoing.destroy()
    }
    upstream.on("error", () => outgoing.destroy())
    incoming.pipe(upstream)
    if (fate === "hungUp") return void upstream.on("finish", () => setTimeout(() => (upstream.destroy(), lose()), 3))
    upstream.on("response", async (response) => {
      const body = await buffer(response)
      if (response.statusCode === 409) seen.inFlight++
      if (response.headers["idempotent-replayed"]) seen.replayed++
      if (fate === "dropped") return lose()
      outgoing.writeHead(response.statusCode, response.headers)
      if (fate === "cut") outgoing.write(body.subarray(0, 10), lose)
      else outgoing.end(body)
    })
  })
  await once(proxy.listen(0, "127.0.0.1"), "listening")
  onTestFinished(() => void proxy.close().closeAllConnections())
  return { url: `http://127.0.0.1:${proxy.address().port}`, seen }
}

it.each([
  ["Redis", startRedis],
  ["Postgres", startPostgres]
])("makes 1,000 charges for 1,000 payments through a lossy proxy and two servers, on %s", async (name, startStore) => {
  const store = await startStore()
  onTestFinished(() => store.stop())
  const servers = await Promise.all([startServer(store.url), startServer(store.url)])
  const proxy = await startLossyProxy(servers.map(({ port }) => port))

  const receipts = await Effect.gen(function* () {
    // At this rate of loss, one run in 170 would have a payment lose all of its default ten attempts.
    const retrying = HttpTier.withRetries(yield* HttpClient.HttpClient, { attempts: 30, within: "5 minutes" })
    const client = HttpClient.filterStatusOk(retrying)
    const pay = (order: number) =>
      Effect.flatMap(client.post(`${proxy.url}/payments`, { body: HttpBody.unsafeJson({ order }) }), ({ json }) => json)
    return yield* Effect.forEach(Array(payments).keys(), pay, { concurrency: 50 })
  }).pipe(Effect.provide(FetchHttpClient.layer), Effect.runPromise)

  const charges = () => servers.flatMap((server) => server.charges).sort((a, b) => a.order - b.order)
  await vi.waitUntil(() => charges().length >= payments, { timeout: 60_000 })
  console.log(name, { charges: servers.map((server) => server.charges.length), ...proxy.seen })
  expect(charges()).toHaveLength(payments)
  expect(charges()).toEqual(receipts)
  for (const server of servers) expect(server.charges.length).toBeGreaterThan(300)
  for (const count of Object.values(proxy.seen)) expect(count).toBeGreaterThan(0)
})
