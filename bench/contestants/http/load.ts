// The load generator: one keep-alive socket for each request in flight. It shares the machine with the server and
// Redis, so it writes and reads raw HTTP/1.1, at a fraction of a general client's cost.
import { once } from "node:events"
import { connect } from "node:net"
import { setTimeout as sleep } from "node:timers/promises"
import type { Open } from "../../harness/contestant.js"
import { loops } from "../../harness/loops.js"
import { Workload } from "../../harness/workload.js"

interface Connection {
  readonly post: (key: string, body: string) => Promise<unknown>
  readonly close: () => void
}

const openConnection = async ({ hostname, port, host, pathname }: URL): Promise<Connection> => {
  const socket = connect({ host: hostname, port: Number(port), noDelay: true }).setEncoding("latin1")
  await once(socket, "connect")
  let received = ""
  let pending: { resolve: (body: unknown) => void; reject: (error: Error) => void } | undefined
  socket.on("data", (chunk: string) => {
    received += chunk
    const bodyStart = received.indexOf("\r\n\r\n") + 4
    if (bodyStart < 4) return
    const length = /^content-length: (\d+)/im.exec(received)?.[1]
    if (length === undefined || !received.startsWith("HTTP/1.1 201")) {
      return pending?.reject(new Error(`expected 201 with a Content-Length, got ${JSON.stringify(received)}`))
    }
    if (received.length < bodyStart + Number(length)) return
    pending?.resolve(JSON.parse(received.slice(bodyStart)))
    received = ""
  })
  socket.on("error", (error) => pending?.reject(error))
  socket.on("close", () => pending?.reject(new Error("the server closed a connection")))
  const head = `POST ${pathname} HTTP/1.1\r\nHost: ${host}\r\nX-User: user-1\r\nContent-Type: application/json\r\n`
  return {
    post: (key, body) =>
      new Promise((resolve, reject) => {
        pending = { resolve, reject }
        socket.write(`${head}Idempotency-Key: ${key}\r\nContent-Length: ${body.length}\r\n\r\n${body}`)
      }),
    close: () => socket.destroy()
  }
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const url = new URL(setting.url)
  return {
    run: async (phase, budget) => {
      const connections = await Promise.all(Array.from({ length: setting.concurrency }, () => openConnection(url)))
      const post = (order: number, lane: number): Promise<unknown> =>
        (connections[lane] as Connection).post(workload.key(order), `{"order":${order},"amount":4200,"currency":"EUR"}`)
      const sample = await workload.time(phase, budget, loops(setting.concurrency, post, workload))
      for (const connection of connections) connection.close()
      // The peers store a response after sending it.
      await sleep(25)
      return sample
    },
    close: async () => {}
  }
}

export default open
