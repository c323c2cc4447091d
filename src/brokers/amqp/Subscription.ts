import type { Channel, ConsumeMessage } from "amqplib"
import { hash } from "node:crypto"
import { setTimeout as sleep } from "node:timers/promises"
import { envelopeMark } from "../shared/publisher.js"
import type { Runner } from "../shared/Runner.js"
import { type Held, type Progress, seeThrough } from "../shared/seeThrough.js"
import type { Delivery } from "../shared/types.js"
import { type Copier, recall, returnsOf } from "./copies.js"

/** One `basic.consume`, and how much of its prefetch is taken by messages that stepped aside. */
interface Window {
  tag: string | undefined
  aside: number
}

const maxAside = 1000
// A channel that closes right after its acks loses the last of them on a busy quorum queue, and AMQP cannot confirm an ack.
const ackLinger = 500
// A quorum queue drops a message after 20, guilty or not. The rest are for workers that die before its copy is stored.
const maxReturns = 5

const text = (value: unknown): string | undefined => (typeof value === "string" && value !== "" ? value : undefined)

const identityOf = ({ content, properties: { messageId } }: ConsumeMessage): string =>
  `${hash("sha256", content, "base64")}${text(messageId) ?? ""}`

const deliveryOf = (message: ConsumeMessage, origin: string, lost: number, isLost: () => boolean): Delivery => {
  const { appId, correlationId, headers, messageId, type } = message.properties
  return {
    raw: message,
    body: message.content,
    marked: type === envelopeMark,
    plain: {
      id: text(messageId),
      source: text(appId) === undefined ? origin : `${origin}/${appId}`,
      topic: message.fields.routingKey,
      correlationId: text(correlationId),
      traceparent: text(headers?.["traceparent"])
    },
    again: lost > 0 ? { lost, identity: identityOf(message) } : undefined,
    isLost
  }
}

/** Consumes a queue for the life of one channel. */
export class Subscription {
  /** Resolves when the channel closes, or RabbitMQ cancels the consumer. */
  readonly ended: Promise<void>
  readonly #channel: Channel
  readonly #queue: string
  readonly #origin: string
  readonly #runner: Runner
  readonly #copier: Copier
  readonly #unsettled = new Set<Promise<void>>()
  #window: Window = { tag: undefined, aside: 0 }
  /** A newer window that has had no message yet. */
  #spare: Window | undefined
  #aside = 0
  #lastAck = -Infinity
  #isLost = false
  #end!: () => void

  constructor(channel: Channel, queue: string, runner: Runner, copier: Copier) {
    this.#channel = channel
    this.#queue = queue
    this.#origin = `amqp/${encodeURIComponent(queue)}`
    this.#runner = runner
    this.#copier = copier
    this.ended = new Promise((resolve) => {
      this.#end = () => {
        this.#isLost = true
        resolve()
      }
    })
    channel.on("close", this.#end)
  }

  async start(): Promise<void> {
    await this.#channel.prefetch(Math.min(2 * this.#runner.concurrency, 65_535))
    await this.#open(this.#window)
  }

  /** Asks for no more messages. */
  stop(): void {
    for (const window of [this.#spare, this.#window]) this.#cancel(window)
  }

  /** Waits until every message is settled. Closing the channel before its connection lets the last acks out. */
  async close(): Promise<void> {
    await Promise.all(this.#unsettled)
    await sleep(Math.max(0, this.#lastAck + ackLinger - performance.now()))
    await this.#channel.close()
  }

  async #open(window: Window): Promise<void> {
    const receive = (message: ConsumeMessage | null): void => {
      if (message === null) return this.#end()
      if (window === this.#spare) {
        this.#cancel(this.#window)
        this.#window = window
        this.#spare = undefined
      }
      const settled: Promise<void> = this.#see(message, window).then(() => void this.#unsettled.delete(settled))
      this.#unsettled.add(settled)
    }
    window.tag = (await this.#channel.consume(this.#queue, receive)).consumerTag
    if (this.#runner.closing.aborted) this.stop()
    this.#makeRoom()
  }

  #cancel(window: Window | undefined): void {
    if (window?.tag !== undefined) this.#channel.cancel(window.tag).catch(() => {})
  }

  // Held messages would fill the prefetch, which cannot be raised. A new consumer starts with all of its own, and a
  // cancelled one's messages stay with the channel. The old one is cancelled only once the new one gets a message: on a
  // queue with a single active consumer it never does, and cancelling would hand the queue to another worker.
  #makeRoom(): void {
    const { aside, tag } = this.#window
    if (tag === undefined || aside < this.#runner.concurrency || this.#aside - aside >= maxAside) return
    if (this.#spare !== undefined || this.#isLost || this.#runner.closing.aborted) return
    this.#open((this.#spare = { tag: undefined, aside: 0 })).catch(this.#end)
  }

  async #see(message: ConsumeMessage, window: Window): Promise<void> {
    const history = recall(message)
    const ack = (): void => {
      this.#lastAck = performance.now()
      this.#channel.ack(message)
    }
    const exchange = (progress: Progress): Promise<void> =>
      this.#copier.putBack(message, { ...progress, lost: history.lost }).then(ack)
    let isAside = false
    const countAside = (change: number): void => {
      window.aside += change
      this.#aside += change
      this.#makeRoom()
    }
    const held: Held = {
      delivery: deliveryOf(message, this.#origin, history.lost, () => this.#isLost),
      ack,
      exchange,
      deadLetter: (reason) => this.#copier.deadLetter(message, reason).then(ack),
      // A requeue keeps its place, but counts as a loss. So it is only for a message that has none.
      giveBack: async (progress) =>
        progress === undefined && history.lost === 0 ? this.#channel.nack(message) : exchange(progress ?? history),
      stepAside: () => {
        if (!isAside) countAside(1)
        isAside = true
      },
      // While the spare window gets nothing, only an ack makes room.
      isInTheWay: () => this.#spare !== undefined && window === this.#window && window.aside > this.#runner.concurrency
    }
    if (this.#needsCopy(message) && (await this.#isSwapped(exchange(history)))) return
    await seeThrough(this.#runner, held, history)
    if (isAside) countAside(-1)
  }

  // A copy starts the quorum queue's count again, and carries the count that a classic queue does not keep.
  #needsCopy(message: ConsumeMessage): boolean {
    const returns = returnsOf(message)
    return returns > 0 ? returns >= maxReturns : message.fields.redelivered && this.#runner.needsBrokersCount
  }

  // The copy can arrive before the ack has left, and if it killed the worker then, there would be two.
  #isSwapped(swap: Promise<void>): Promise<boolean> {
    this.#runner.shield(swap.then(() => sleep(ackLinger)))
    return swap.then(
      () => true,
      (error: unknown) => (this.#runner.warn("A redelivered message could not be put back", error), false)
    )
  }
}
