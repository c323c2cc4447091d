import { once } from "node:events"
import { type AddressInfo, connect, createServer, type Socket } from "node:net"
import { host } from "./ports.js"

/** A TCP proxy on 127.0.0.1 that breaks the network on demand. */
export interface Proxy {
  readonly port: number
  /** Destroys every open connection. New ones are accepted. */
  readonly cut: () => void
  /** Passes nothing either way, not even a close. As in a real partition, what was sent arrives after `restore`. */
  readonly blackHole: () => void
  /** Destroys every open connection and resets new ones, until `restore`. */
  readonly refuse: () => void
  /** Holds the client's bytes back, in order, so that a round trip takes this much longer. */
  readonly delay: (millis: number) => void
  /** Forwards the next bytes that any client sends, swallows the reply and cuts that connection. */
  readonly dropNextReply: () => void
  /** Ends `blackHole`, `refuse`, `delay` and a `dropNextReply` that has not fired. */
  readonly restore: () => void
  readonly stop: () => Promise<void>
}

const healthy = { blackHole: false, refuse: false, delay: 0, dropNextReply: false }

/** Starts a proxy in front of a loopback port. It runs on this process's event loop. */
export const startProxy = async (targetPort: number): Promise<Proxy> => {
  const faults = { ...healthy }
  const sockets = new Set<Socket>()
  const flushes = new Set<() => void>()

  /** Passes on what `from` sends, and then its close, in order. */
  const relay = (from: Socket, to: Socket, delay: () => number, deliver: (bytes: Buffer) => void): void => {
    const queue: Array<{ readonly due: number; readonly send: () => void }> = []
    let timer: NodeJS.Timeout | undefined
    const flush = (): void => {
      clearTimeout(timer)
      while (!faults.blackHole && queue[0] !== undefined) {
        const wait = queue[0].due - performance.now()
        if (wait > 0) {
          timer = setTimeout(flush, wait).unref()
          return
        }
        queue.shift()?.send()
      }
    }
    const enqueue = (send: () => void): void => {
      queue.push({ due: performance.now() + delay(), send })
      flush()
    }
    sockets.add(from)
    flushes.add(flush)
    from.on("data", (bytes) => enqueue(() => deliver(bytes)))
    from.on("end", () => enqueue(() => to.end()))
    from.on("error", () => {}) // A close follows.
    from.on("close", () => {
      sockets.delete(from)
      enqueue(() => {
        flushes.delete(flush)
        to.destroySoon()
      })
    })
  }

  const options = { noDelay: true, allowHalfOpen: true }
  const server = createServer(options, (client) => {
    if (faults.refuse) return void client.on("error", () => {}).resetAndDestroy()
    const target = connect({ ...options, host, port: targetPort })
    let dropReply = false
    const request = (bytes: Buffer): void => {
      dropReply ||= faults.dropNextReply
      if (dropReply) faults.dropNextReply = false
      target.write(bytes)
    }
    const reply = (bytes: Buffer): void => void (dropReply ? client.destroy() : client.write(bytes))
    relay(client, target, () => faults.delay, request)
    relay(target, client, () => 0, reply)
  })
  await once(server.listen(0, host), "listening")

  const cut = (): void => sockets.forEach((socket) => socket.destroy())
  return {
    port: (server.address() as AddressInfo).port,
    cut,
    blackHole: () => void (faults.blackHole = true),
    refuse: () => {
      faults.refuse = true
      cut()
    },
    delay: (millis) => void (faults.delay = millis),
    dropNextReply: () => void (faults.dropNextReply = true),
    restore: () => {
      Object.assign(faults, healthy)
      flushes.forEach((flush) => flush())
    },
    stop: () =>
      new Promise((resolve) => {
        server.close(() => resolve())
        cut()
      })
  }
}
