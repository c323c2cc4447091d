import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Socket } from "node:net"

const checksPerTimeout = 10

/**
 * Destroys each socket that has carried nothing for `timeout` while an answer was due, so that its client connects again.
 * It counts checks rather than time, so a stall of this process does not pass for silence.
 */
export const dropWhenSilent = (
  awaited: () => Iterable<Socket>,
  timeout: number
): Effect.Effect<unknown, never, Scope.Scope> => {
  let seen = new Map<Socket, { readonly bytes: number; readonly silentChecks: number }>()
  const check = Effect.sync(() => {
    const before = seen
    seen = new Map()
    for (const socket of awaited()) {
      const last = before.get(socket)
      const silentChecks = last !== undefined && last.bytes === socket.bytesRead ? last.silentChecks + 1 : 0
      if (silentChecks < checksPerTimeout) seen.set(socket, { bytes: socket.bytesRead, silentChecks })
      else socket.destroy()
    }
  })
  const watch = Effect.forever(Effect.delay(check, timeout / checksPerTimeout))
  // On real time, as the socket is: a TestClock that jumps ahead would drop a healthy one.
  return Effect.forkScoped(Effect.interruptible(Effect.withClock(watch, Clock.make())))
}
