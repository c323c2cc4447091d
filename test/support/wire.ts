import { Effect } from "effect"
import { once } from "node:events"
import { type AddressInfo, connect, createServer, type Socket } from "node:net"
import { startProxy } from "../../scripts/servers/index.js"

const withPort = (url: string, port: number) => Object.assign(new URL(url), { port }).href

/** A server of the test's own, until the test ends. */
export const owned = <S extends { stop: () => Promise<unknown> }>(start: () => Promise<S>) =>
  Effect.acquireRelease(Effect.promise(start), (server) => Effect.promise(server.stop))

/** A proxy that breaks on demand, in front of a test server, until the test ends. */
export const faultyProxy = (url: string) =>
  owned(() => startProxy(Number(new URL(url).port))).pipe(
    Effect.map((proxy) => ({ ...proxy, url: withPort(url, proxy.port) }))
  )

/**
 * A proxy that counts round trips to a test server: each match of `request`, or without one each time that a client
 * speaks after the server has.
 */
export const countingProxy = (url: string, request?: RegExp) =>
  Effect.gen(function* () {
    const { hostname, port } = new URL(url)
    const sockets: Array<Socket> = []
    let trips = 0
    const server = createServer({ noDelay: true }, (client) => {
      const target = connect({ host: hostname, port: Number(port), noDelay: true })
      let answered = true
      client.on("data", (bytes) => {
        trips += request === undefined ? Number(answered) : (bytes.toString("latin1").match(request)?.length ?? 0)
        answered = false
      })
      target.on("data", () => (answered = true))
      client.pipe(target).pipe(client)
      sockets.push(
        client.on("error", () => {}),
        target.on("error", () => {})
      )
    })
    yield* Effect.promise(() => once(server.listen(0, hostname), "listening"))
    yield* Effect.addFinalizer(() => Effect.sync(() => [server.close(), sockets.forEach((socket) => socket.destroy())]))
    return {
      url: withPort(url, (server.address() as AddressInfo).port),
      count: <A, E, R>(effect: Effect.Effect<A, E, R>) =>
        Effect.suspend(() => {
          const before = trips
          return Effect.map(effect, () => trips - before)
        })
    }
  })
