import { AckPolicy, type ConsumerMessages, jetstream, type JetStreamOptions, type JsMsg } from "@nats-io/jetstream"
import { Match } from "@nats-io/transport-node"
import type { Adapter, Intake } from "../shared/consumer.js"
import { bestEffort, longestTimer } from "../shared/promises.js"
import { envelopeMark } from "../shared/publisher.js"
import type { Runner } from "../shared/Runner.js"
import { seeThrough } from "../shared/seeThrough.js"
import type { Delivery } from "../shared/types.js"
import { type Connection, type Link, link, typeHeader } from "./connection.js"
import { deadLetter } from "./deadLetters.js"

export interface Source {
  readonly connection: Connection
  readonly stream: string
  readonly consumer: string
  readonly deadLetters?: string | undefined
  readonly jetstream?: JetStreamOptions | undefined
}

// Sequences start again when a stream is made anew.
const placeOf = (message: JsMsg): string => `${message.seq}@${message.timestampNanos}`

const deliveryOf = (message: JsMsg, source: string, isAgain: boolean, isLost: () => boolean): Delivery => ({
  raw: message,
  body: message.data,
  marked: message.headers?.get(typeHeader) === envelopeMark,
  plain: {
    id: message.headers?.get("Nats-Msg-Id") || placeOf(message),
    source,
    topic: message.subject,
    traceparent: message.headers?.get("traceparent", Match.IgnoreCase) || undefined
  },
  // The delivery count also grows with hand-backs and while no worker is up, so it would blame the innocent.
  again: isAgain ? { lost: 0, identity: placeOf(message) } : undefined,
  isLost
})

const pullFrom = async (source: Source, { close, nats }: Link, runner: Runner): Promise<Intake> => {
  const js = jetstream(nats, source.jetstream)
  const consumer = await js.consumers.get(source.stream, source.consumer)
  const { config, num_ack_pending } = await consumer.info(true)
  if (config.ack_policy !== AckPolicy.Explicit) {
    throw new Error(`its ack_policy is "${config.ack_policy}", which acks unfinished messages. Make it "explicit"`)
  }
  const origin = `nats/${source.stream}`
  const isClosed = (): boolean => nats.isClosed()
  const unsettled = new Map<JsMsg, Promise<void>>()
  // Those that run or are next in line. A message that stepped aside is bounded by the consumer's max_ack_pending.
  let active = 0
  // After a worker's death, nats-server 2.9 can send a message again as a first delivery, to whoever pulls next.
  let doubtful = num_ack_pending > 0 ? 2 * runner.concurrency : 0
  let onRoom: (() => void) | undefined
  let pull: ConsumerMessages | undefined

  // The client writes to its socket in the next microtask, which would make a system call of every ack.
  const finished: Array<JsMsg> = []
  const sendAcks = (): void => {
    try {
      for (const message of finished.splice(0)) message.ack()
    } catch (error) {
      runner.warn("Finished messages could not be acked, and will be skipped when they return", error)
    }
  }

  const receive = (message: JsMsg): void => {
    let isActive = true
    active++
    const stepAside = (): void => {
      if (isActive && --active <= runner.concurrency) onRoom?.()
      isActive = false
    }
    const held = {
      delivery: deliveryOf(message, origin, doubtful-- > 0 || message.redelivered, isClosed),
      ack: () => void (finished.push(message) === 1 && process.nextTick(sendAcks)),
      deadLetter: (reason: string) => deadLetter(js, source.deadLetters, message, reason),
      stepAside,
      giveBack: async () =>
        message.info.deliveryCount === config.max_deliver
          ? held.deadLetter("Its worker closed during the last delivery that max_deliver allows")
          : message.nak()
    }
    const settled = seeThrough(runner, held, { failures: 0, wait: 0 })
    unsettled.set(
      message,
      settled.then(() => (unsettled.delete(message), stepAside()))
    )
  }

  // `fetch` rather than `consume`, whose buffer hides messages while their ack_wait runs out.
  const pullAll = async (): Promise<void> => {
    while (!runner.closing.aborted) {
      if (active > runner.concurrency) {
        await new Promise<void>((resolve) => (onRoom = resolve))
        continue
      }
      // They leave in one write with the fetch's subscription.
      sendAcks()
      try {
        pull = await consumer.fetch({
          max_messages: Math.min(2 * runner.concurrency - active, config.max_batch || Infinity),
          expires: Math.max(1000, Math.min(10_000, (config.max_expires || Infinity) / 1e6))
        })
        if (runner.closing.aborted) pull.stop()
        for await (const message of pull) receive(message)
      } catch (error) {
        runner.warn("JetStream did not deliver", error)
        await runner.pause(1000)
      }
    }
  }

  const shortestAckWait = Math.min(config.ack_wait ?? 30e9, ...(config.backoff ?? [])) / 1e6
  const keepAlive = setInterval(
    () => {
      if (!nats.isClosed() && !nats.isDraining()) for (const message of unsettled.keys()) message.working()
    },
    Math.min(shortestAckWait / 4, longestTimer)
  )
  const pulling = pullAll()
  runner.closing.addEventListener("abort", () => {
    pull?.stop()
    onRoom?.()
  })
  return {
    close: async () => {
      await bestEffort(pulling.then(() => Promise.all(unsettled.values())))
      clearInterval(keepAlive)
      sendAcks()
      await close()
    }
  }
}

export const openPuller =
  (source: Source): Adapter["open"] =>
  async (runner) => {
    const opened = await link(source.connection)
    try {
      return await pullFrom(source, opened, runner)
    } catch (error) {
      await opened.close()
      throw error
    }
  }
