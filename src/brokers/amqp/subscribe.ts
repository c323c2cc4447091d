import type { Channel, ConsumeMessage } from "amqplib"
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"
import { hash } from "node:crypto"
import type { Delivery, Intake, Progress, QueueCall } from "../consumer/Transport.js"
import { bestEffort, inTime } from "../shared/patience.js"
import { envelopeMark } from "../shared/publisher.js"
import { type Copier, recall, returnsOf } from "./copies.js"

/** Consumes a queue for the life of one channel. */
export interface Subscription {
  /** Waits until the channel closes, or RabbitMQ cancels the consumer. */
  readonly ended: Effect.Effect<void>
  readonly isLost: () => boolean
  /** Asks for no more messages. */
  readonly stop: () => void
}

/** One `basic.consume`, and how much of its prefetch is taken by messages that wait for their next try. */
interface Window {
  tag: string | undefined
  waiting: number
}

const maxWaiting = 1000
// A channel that closes right after its acks loses the last of them on a busy quorum queue, and AMQP cannot confirm an ack.
const ackLinger = 500
// A quorum queue drops a message after 20 returns. The other 15 are for workers that die before its copy is stored.
const maxReturns = 5

const text = (value: unknown): string | undefined => (typeof value === "string" && value !== "" ? value : undefined)

export const subscribe: (
  channel: Channel,
  queue: string,
  copier: Copier,
  intake: Intake<ConsumeMessage, string | undefined>
) => Effect.Effect<Subscription, unknown, Scope.Scope> = Effect.fnUntraced(function* (channel, queue, copier, intake) {
  const { concurrency, deliver } = intake
  const origin = `amqp/${encodeURIComponent(queue)}`
  const clock = yield* Effect.clock
  const ended = yield* Effect.makeLatch()
  // A Latch wakes those that wait in order, which awaiting the swaps' fibers would not.
  const noSwaps = yield* Effect.makeLatch(true)
  const fork = yield* FiberSet.makeRuntime()
  let current: Window = { tag: undefined, waiting: 0 }
  // A newer window that has had no message yet.
  let spare: Window | undefined
  let [waiting, swaps, lastAck, hasEnded, isStopped] = [0, 0, -Infinity, false, false]

  const isLost = (): boolean => hasEnded
  const end = (): void => ((hasEnded = true), ended.unsafeOpen())
  const cancel = (window: Window | undefined): void => {
    if (window?.tag !== undefined) channel.cancel(window.tag).catch(() => {})
  }
  const stop = (): void => ((isStopped = true), cancel(spare), cancel(current))

  const open = async (window: Window): Promise<void> => {
    const consumed = await channel.consume(queue, (message) => (message === null ? end() : receive(message, window)))
    window.tag = consumed.consumerTag
    return isStopped ? stop() : makeRoom()
  }

  // Waiting messages would fill the prefetch, which cannot be raised. A new consumer starts with all of its own, and a
  // cancelled one's messages stay with the channel. The old one is cancelled only once the new one gets a message: on a
  // queue with a single active consumer it never does, and cancelling would hand the queue to another worker.
  const makeRoom = (): void => {
    if (current.tag === undefined || current.waiting < concurrency || waiting - current.waiting >= maxWaiting) return
    if (spare === undefined && !hasEnded && !isStopped) open((spare = { tag: undefined, waiting: 0 })).catch(end)
  }

  // A redelivered message may kill the worker. If it did so between a swap's copy and its ack, there would be two.
  const afterSwaps = Effect.suspend(() => (swaps === 0 ? Effect.void : bestEffort(noSwaps.await)))
  const swapOrDeliver = Effect.fnUntraced(function* (
    swap: QueueCall,
    delivery: Delivery<ConsumeMessage, string | undefined>
  ) {
    if (swaps++ === 0) noSwaps.unsafeClose()
    const exit = yield* Effect.exit(swap)
    if (exit._tag === "Success") yield* Effect.sleep(ackLinger)
    if (--swaps === 0) noSwaps.unsafeOpen()
    if (exit._tag === "Success") return
    intake.warn("A redelivered message could not be put back", Cause.squash(exit.cause))
    deliver(delivery)
  }, Effect.interruptible)

  const receive = (message: ConsumeMessage, window: Window): void => {
    if (window === spare) {
      cancel(current)
      ;[current, spare] = [window, undefined]
    }
    const history = recall(message)
    const { appId, correlationId, headers, messageId, type } = message.properties
    const [id, { lost }] = [text(messageId), history]
    const ack = (): QueueCall => {
      lastAck = clock.unsafeCurrentTimeMillis()
      channel.ack(message)
      return Effect.void
    }
    const putBack = (progress: Progress): QueueCall =>
      Effect.flatMap(copier.putBack(message, { ...progress, lost }), ack)
    const delivery: Delivery<ConsumeMessage, string | undefined> = {
      id,
      body: message.content,
      raw: message,
      isEnvelope: type === envelopeMark,
      metadata: {
        source: text(appId) === undefined ? origin : `${origin}/${appId}`,
        topic: message.fields.routingKey,
        correlationId: text(correlationId),
        traceparent: text(headers?.["traceparent"])
      },
      progress: history,
      redelivery:
        lost > 0
          ? { identity: hash("sha256", message.content, "base64") + (id ?? ""), lost, beforeTry: afterSwaps }
          : undefined,
      isLost,
      ack,
      putBack,
      deadLetter: (reason) => Effect.flatMap(copier.deadLetter(message, reason), ack),
      // A requeue keeps the message's place, but counts as a loss. So it is only for a message that has none.
      handBack: () => (lost === 0 ? Effect.sync(() => channel.nack(message)) : putBack(history)),
      onWaiting: (change) => {
        window.waiting += change
        waiting += change
        makeRoom()
      },
      // While the spare window gets nothing, only an ack makes room.
      isInTheWay: () => spare !== undefined && window === current && window.waiting > concurrency
    }

    // A copy starts the quorum queue's count again, and carries the count that a classic queue does not keep.
    const returns = returnsOf(message)
    const needsCopy = returns > 0 ? returns >= maxReturns : message.fields.redelivered && intake.needsBrokersCount
    if (needsCopy) fork(swapOrDeliver(putBack(history), delivery))
    else deliver(delivery)
  }

  channel.on("close", end)
  yield* inTime(Effect.tryPromise(() => channel.prefetch(Math.min(2 * concurrency, 65_535)).then(() => open(current))))
  // Closing the channel before its connection lets the last acks out.
  const linger = Effect.suspend(() =>
    Effect.sleep(Math.min(lastAck + ackLinger - clock.unsafeCurrentTimeMillis(), ackLinger))
  )
  const close = Effect.all([noSwaps.await, linger, Effect.tryPromise(() => channel.close())])
  yield* Effect.addFinalizer(() => (hasEnded ? Effect.void : bestEffort(close)))
  return { ended: ended.await, isLost, stop }
})
