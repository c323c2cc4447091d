import type { ConsumeMessage } from "amqplib"
import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import * as ScopedRef from "effect/ScopedRef"
import { hash, randomUUID } from "node:crypto"
import type { Delivery, Intake, Progress, QueueCall, Transport } from "../consumer/Transport.js"
import { bestEffort, inTime } from "../shared/patience.js"
import { envelopeMark } from "../shared/publisher.js"
import { reopening } from "../shared/reopening.js"
import { openConfirmChannel } from "./ConfirmChannel.js"
import type { Dial } from "./connection.js"
import { type Copies, copyToDeadLetters, copyToQueue, type DeadLetters, recall, returnsOf } from "./copies.js"

type Id = string | undefined

/** One `basic.consume`, and how much of its prefetch is taken by messages that wait for their next try. */
interface Window {
  readonly tag: string
  waiting: number
}

const maxWaiting = 1000
// A channel that closes right after its acks loses the last of them on a busy quorum queue, and AMQP cannot confirm an ack.
const ackLinger = 500
// A quorum queue drops a message after 20 returns. The other 15 are for workers that die before its copy is stored.
const maxReturns = 5

const text = (value: unknown): string | undefined => (typeof value === "string" && value !== "" ? value : undefined)

/** Consumes a queue for the life of one channel, which ends when it closes or RabbitMQ cancels the consumer. */
const subscribe = Effect.fnUntraced(function* (dial: Dial, copies: Copies, intake: Intake<ConsumeMessage, Id>) {
  const { concurrency, deliver, warn } = intake
  const onError = (error: unknown): void => warn("RabbitMQ reported an error", error)
  const { destroy, model } = yield* dial(onError)
  const channel = (yield* inTime(Effect.tryPromise(() => model.createChannel()))).on("error", onError)
  const origin = `amqp/${encodeURIComponent(copies.queue)}`
  const clock = yield* Effect.clock
  const ended = yield* Effect.makeLatch()
  // A Latch wakes those that wait in order, which awaiting the swaps' fibers would not.
  const noSwaps = yield* Effect.makeLatch(true)
  const fork = yield* FiberSet.makeRuntime()
  let current: Window = { tag: randomUUID(), waiting: 0 }
  // A newer window that has had no message yet.
  let spare: Window | undefined
  let [waiting, swaps, lastAck, hasEnded, isStopped, isCancelled] = [0, 0, -Infinity, false, false, false]

  const isLost = (): boolean => hasEnded
  const end = (): void => ((hasEnded = true), ended.unsafeOpen())
  const cancel = (window: Window): Promise<unknown> => channel.cancel(window.tag).catch(() => {})
  // RabbitMQ answers a cancel after the messages that were on their way, so these are settled before the close.
  const stop = Effect.promise(async () => {
    isStopped = true
    await Promise.all([spare && cancel(spare), cancel(current)])
    isCancelled = true
  })

  const open = (window: Window): Promise<unknown> =>
    channel.consume(copies.queue, (each) => (each === null ? end() : receive(each, window)), {
      consumerTag: window.tag
    })

  // Waiting messages would fill the prefetch, which cannot be raised. A new consumer starts with all of its own, and a
  // cancelled one's messages stay with the channel. The old one is cancelled only once the new one gets a message: on a
  // queue with a single active consumer it never does, and cancelling would hand the queue to another worker.
  const makeRoom = (): void => {
    if (current.waiting < concurrency || waiting - current.waiting >= maxWaiting) return
    if (spare === undefined && !hasEnded && !isStopped) open((spare = { tag: randomUUID(), waiting: 0 })).catch(end)
  }

  // A redelivered message may kill the worker. If it did so between a swap's copy and its ack, there would be two.
  const afterSwaps = Effect.suspend(() => (swaps === 0 ? Effect.void : bestEffort(noSwaps.await)))
  const swapOrDeliver = Effect.fnUntraced(function* (swap: QueueCall, delivery: Delivery<ConsumeMessage, Id>) {
    if (swaps++ === 0) noSwaps.unsafeClose()
    const exit = yield* Effect.exit(swap)
    if (exit._tag === "Success") yield* Effect.sleep(ackLinger)
    if (--swaps === 0) noSwaps.unsafeOpen()
    if (exit._tag === "Success") return
    warn("A redelivered message could not be put back", Cause.squash(exit.cause))
    deliver(delivery)
  }, Effect.interruptible)

  const receive = (message: ConsumeMessage, window: Window): void => {
    if (window === spare) {
      void cancel(current)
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
      Effect.flatMap(copyToQueue(copies, message, { ...progress, lost }), ack)
    const delivery: Delivery<ConsumeMessage, Id> = {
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
      deadLetter: (reason) => Effect.flatMap(copyToDeadLetters(copies, message, reason), ack),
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
  yield* Effect.addFinalizer(() =>
    // A broker that has left the cancel or this close unanswered would keep the connection's close waiting too.
    Effect.map(isCancelled && !hasEnded ? bestEffort(close) : Effect.void, () => hasEnded || destroy())
  )
  return { ended: ended.await, isLost, stop }
})

/** Keeps one subscription open. Handlers outlive a lost one: their messages come again, and are skipped. */
export const makeTransport = (
  dial: Dial,
  queue: string,
  deadLetters: DeadLetters | undefined
): Transport<ConsumeMessage, never, Id> => ({
  name: queue,
  // A copy that was given up could still arrive, beside its original. A publish ends when its connection does.
  timeout: Duration.infinity,
  // A subscription has its own limit.
  maxWaiting: Infinity,
  open: Effect.fnUntraced(function* (intake) {
    const getChannel = yield* reopening(openConfirmChannel(dial))
    const connect = subscribe(dial, { getChannel, queue, deadLetters }, intake)
    const current = yield* ScopedRef.fromAcquire(connect)
    return {
      receive: () =>
        Effect.flatMap(current, ({ ended, isLost }) =>
          isLost() ? ScopedRef.set(current, connect) : Effect.zipRight(ended, Effect.sleep("250 millis"))
        ),
      stop: () => Effect.flatMap(current, ({ stop }) => stop)
    }
  })
})
