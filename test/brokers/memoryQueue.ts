import { Clock, Effect } from "effect"
import type * as Consumer from "effect-idempotency/consumer"
import type { TestQueue } from "effect-idempotency/testing"

export interface Stored {
  readonly id: string
  readonly body: string
  visibleAt: number
  deliveries: number
  failures: number
}

export interface QueueOptions {
  /** Milliseconds for which a delivered message is hidden. */
  readonly visibility?: number
  /** Replaces members of each delivery. `putBack` is offered here, since a delivery has none by default. */
  readonly change?: (
    delivery: Consumer.Delivery<Stored>,
    putBack: NonNullable<Consumer.Delivery["putBack"]>
  ) => Partial<Consumer.Delivery<Stored>>
}

/** A queue like SQS, on Effect's Clock: a delivered message is hidden for a while, and then comes again. */
export const memoryQueue = ({ change, visibility = 30_000 }: QueueOptions = {}) => {
  const messages = new Set<Stored>()
  const dead: Array<{ body: string; reason: string }> = []
  const changed = Effect.unsafeMakeLatch()
  let sent = 0

  const deliveryOf = (message: Stored): Consumer.Delivery<Stored> => {
    const hide = (millis: number) =>
      Effect.flatMap(Clock.currentTimeMillis, (now) => ((message.visibleAt = now + millis), changed.open))
    const ack = () => Effect.sync(() => messages.delete(message))
    const delivery: Consumer.Delivery<Stored> = {
      id: message.id,
      body: message.body,
      raw: message,
      progress: { failures: message.failures, wait: 0 },
      redelivery: ++message.deliveries > 1 ? { identity: message.id } : undefined,
      ack,
      deadLetter: (reason) => Effect.suspend(() => (dead.push({ body: message.body, reason }), ack())),
      keepAlive: () => hide(visibility),
      handBack: () => hide(0)
    }
    return { ...delivery, ...change?.(delivery, ({ failures, wait }) => ((message.failures = failures), hide(wait))) }
  }

  const transport: Consumer.Transport<Stored> = {
    name: "memory",
    open: ({ deliver }) => {
      const receive = (max: number): Effect.Effect<void> =>
        Effect.flatMap(Clock.currentTimeMillis, (now) => {
          const due = [...messages].filter(({ visibleAt }) => visibleAt <= now).slice(0, max)
          for (const message of due) deliver(deliveryOf(Object.assign(message, { visibleAt: now + visibility })))
          if (due.length > 0) return Effect.void
          changed.unsafeClose()
          const next = Math.min(now + 3_600_000, ...[...messages].map(({ visibleAt }) => visibleAt))
          return Effect.flatMap(Effect.timeoutOption(changed.await, next - now), () => receive(max))
        })
      return Effect.succeed({ receive, keepAliveInterval: `${visibility / 3} millis` })
    }
  }

  const send = (body: string, id = `m-${++sent}`) =>
    Effect.suspend(() => (messages.add({ id, body, visibleAt: 0, deliveries: 0, failures: 0 }), changed.open))

  const underTest: TestQueue = {
    transport,
    send: (body) => send(body),
    pending: Effect.sync(() => messages.size),
    deadLetters: Effect.sync(() => [...dead])
  }
  return { transport, send, messages, dead, underTest }
}
