import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Socket } from "node:net"

const checksPerTimeout = 10

/** Repeats a step until the Scope closes. Sockets and pools live in real time, so it ignores a TestClock. */
export const repeatInRealTime = (step: Effect.Effect<unknown>): Effect.Effect<unknown, never, Scope.Scope> =>
  Effect.forever(step).pipe(Effect.withClock(Clock.make()), Effect.interruptible, Effect.forkScoped)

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
  return repeatInRealTime(Effect.delay(check, timeout / checksPerTimeout))
}
