import type { ConfirmChannel, Message, Options } from "amqplib"
import type { Outcome } from "../../outbox/Publisher.js"
import { patience, Reopening, within } from "../shared/promises.js"
import { unavailable, unsendable } from "../shared/publisher.js"
import { type Dial, fitsShortString, type Link } from "./connection.js"
import { Returns } from "./Returns.js"

/** A message and where it goes. */
export interface Outgoing {
  readonly exchange: string
  readonly routingKey: string
  readonly content: Buffer
  readonly properties: Options.Publish
}

interface Open extends Link {
  readonly channel: ConfirmChannel
  readonly returns: Returns
  /** Why RabbitMQ has stopped reading, during a memory or disk alarm. */
  blocked: string | undefined
  error: unknown
}

/** Publishes with confirms, on a connection of its own: RabbitMQ stops reading from a publisher when it is short of room. */
export class Outlet {
  readonly #open: Reopening<Open>
  // RabbitMQ tells its size limit only by closing the channel, which fails every other message on it too.
  #limit = { bytes: Infinity, until: 0 }

  constructor(dial: Dial) {
    this.#open = new Reopening((lost) => this.#connect(dial, lost))
  }

  /** One outcome for each message. Rejects if the broker cannot be reached, or blocks publishers. */
  async send(messages: ReadonlyArray<Outgoing>, givenUp?: AbortSignal): Promise<Array<Outcome>> {
    const open = await this.ready()
    givenUp?.throwIfAborted()
    // Only the end of the connection frees what it holds. But a blocked one takes no more anyway, and each new one
    // would linger on a server that is short of room and does not read its close.
    givenUp?.addEventListener("abort", () => open.blocked === undefined && open.destroy())
    return Promise.all(messages.map((message) => this.#refusal(message) ?? this.#publish(open, message)))
  }

  /** Connects if need be, and rejects where `send` would. */
  async ready(): Promise<Open> {
    const open = await this.#open.get()
    if (open.blocked !== undefined) throw new Error(`RabbitMQ blocks publishers: ${open.blocked}`)
    return open
  }

  async declareQueue(name: string, options: Options.AssertQueue): Promise<void> {
    await (await this.ready()).channel.assertQueue(name, options)
  }

  close(): Promise<void> {
    return this.#open.end((open) => open.close())
  }

  async #connect(dial: Dial, lost: () => void): Promise<Open> {
    let open: Open | undefined
    const onError = (error: unknown): void => {
      if (open !== undefined) open.error = error
      const bytes = /message size \d+ is larger than .*?(\d+)/.exec(String(error))?.[1]
      if (bytes !== undefined) this.#limit = { bytes: Number(bytes), until: performance.now() + 600_000 }
    }
    const link = await dial(onError)
    try {
      const channel = await within(patience, link.model.createConfirmChannel())
      const returns = new Returns()
      const destroy = (): void => (lost(), link.destroy())
      const opened: Open = { ...link, destroy, channel, returns, blocked: undefined, error: undefined }
      channel.on("error", onError)
      channel.on("close", () => (lost(), void link.close()))
      channel.on("return", ({ content, fields }: Message) => returns.mark({ ...fields, content }))
      link.model.on("blocked", (reason: string) => (opened.blocked = reason))
      link.model.on("unblocked", () => (opened.blocked = undefined))
      return (open = opened)
    } catch (error) {
      await link.close()
      throw error
    }
  }

  #refusal({ content, routingKey }: Outgoing): Outcome | undefined {
    if (!fitsShortString(routingKey)) return unsendable("The routing key is over 255 bytes")
    if (content.length <= this.#limit.bytes || performance.now() > this.#limit.until) return undefined
    return unsendable(`The message is ${content.length} bytes, and RabbitMQ takes ${this.#limit.bytes}`)
  }

  #publish(open: Open, message: Outgoing): Promise<Outcome> {
    const { content, exchange, properties, routingKey } = message
    const watched = open.returns.watch(message)
    return new Promise((resolve) => {
      const settle = (error: unknown): void => {
        open.returns.unwatch(watched)
        if (error != null) return resolve(this.#refusal(message) ?? unavailable(open.error ?? error))
        if (!watched.isReturned) return resolve("confirmed")
        resolve(
          unsendable(`No queue is bound to ${JSON.stringify(routingKey)} on exchange ${JSON.stringify(exchange)}`)
        )
      }
      try {
        open.channel.publish(exchange, routingKey, content, { ...properties, mandatory: true }, settle)
      } catch (error) {
        settle(error)
      }
    })
  }
}
