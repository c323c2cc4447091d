import { randomInt } from "node:crypto"
import { once } from "node:events"
import { createServer } from "node:net"

export const host = "127.0.0.1"

const handedOut = new Set<number>()

/** A free port below the ephemeral range, so that no outgoing connection takes it while its server is down. */
export const freePort = async (): Promise<number> => {
  for (;;) {
    const port = randomInt(10_000, 32_768)
    if (handedOut.has(port)) continue
    handedOut.add(port)
    const probe = createServer().listen(port, host)
    try {
      await once(probe, "listening")
      await once(probe.close(), "close")
      return port
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "EADDRINUSE") throw error
    }
  }
}

/** Starts again, on new ports, when another process took one between our check and the server's bind. */
export const retryPortRace = async <A>(start: () => Promise<A>): Promise<A> => {
  for (let attempt = 1; ; attempt++) {
    try {
      return await start()
    } catch (error) {
      if (
        attempt === 5 ||
        !/address (already )?in use|eaddrinuse|could not bind to distribution port/i.test(String(error))
      )
        throw error
    }
  }
}
