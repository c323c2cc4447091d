import type { ConfirmChannel, Message, Options } from "amqplib"
import type { Outcome } from "../../outbox/Publisher.js"
import { Reopening } from "../shared/promises.js"
import { unavailable, unsendable } from "../shared/publisher.js"
import { type Dial, fitsShortString, type Link } from "./connection.js"

/** A message and where it goes. */
export interface Outgoing {
  readonly exchange: string
  readonly routingKey: string
  readonly content: Buffer
  readonly properties: Options.Publish
}

interface Open extends Link {
  readonly channel: ConfirmChannel
  readonly unconfirmed: Map<Outgoing, { returned: boolean }>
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

  /** One outcome for each message. Rejects if the broker cannot be reached. */
  async send(messages: ReadonlyArray<Outgoing>): Promise<Array<Outcome>> {
    const open = await this.#open.get()
    return Promise.all(messages.map((message) => this.#refusal(message) ?? this.#publish(open, message)))
  }

  async declareQueue(name: string, options: Options.AssertQueue): Promise<void> {
    await (await this.#open.get()).channel.assertQueue(name, options)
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
      const channel = await link.model.createConfirmChannel()
      const unconfirmed: Open["unconfirmed"] = new Map()
      channel.on("error", onError)
      channel.on("close", () => (lost(), void link.close()))
      // A return comes before its confirm, and carries no delivery tag.
      channel.on("return", ({ content, fields }: Message) => {
        for (const [sent, state] of unconfirmed) {
          const isSame = sent.routingKey === fields.routingKey && sent.exchange === fields.exchange
          if (isSame && sent.content.equals(content)) state.returned = true
        }
      })
      return (open = { ...link, channel, unconfirmed, error: undefined })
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
    const state = { returned: false }
    open.unconfirmed.set(message, state)
    return new Promise((resolve) => {
      const settle = (error: unknown): void => {
        open.unconfirmed.delete(message)
        if (error != null) return resolve(this.#refusal(message) ?? unavailable(open.error ?? error))
        if (!state.returned) return resolve("confirmed")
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
