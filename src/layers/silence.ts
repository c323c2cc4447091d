import type { Socket } from "node:net"

const checksPerTimeout = 10

/**
 * Destroys a socket that has carried nothing for `timeout` while an answer was due, so that its client connects again.
 * It counts checks rather than time, so a stall of this process does not pass for silence. Call the result to stop it.
 */
export const dropWhenSilent = (awaited: () => Socket | undefined, timeout: number): (() => void) => {
  let traffic = 0
  let silentChecks = 0
  const check = (): void => {
    const socket = awaited()
    const before = traffic
    traffic = socket?.bytesRead ?? -1
    silentChecks = socket !== undefined && traffic === before ? silentChecks + 1 : 0
    if (silentChecks < checksPerTimeout) return
    silentChecks = 0
    socket?.destroy()
  }
  const timer = setInterval(check, Math.min(timeout / checksPerTimeout, 2 ** 31 - 1)).unref()
  return () => clearInterval(timer)
}
