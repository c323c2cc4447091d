import { type ChannelModel, connect, type Options, type SocketOptions } from "amqplib"
import * as Redacted from "effect/Redacted"
import { bestEffort, patience } from "../shared/promises.js"

/** Where RabbitMQ is. */
export interface ConnectionOptions {
  /** An `amqp://` or `amqps://` URL, or amqplib's object form of one. The Layer connects, and reconnects, by itself. */
  readonly connection: string | Redacted.Redacted<string> | Options.Connect
  /** amqplib's socket options, such as TLS certificates. */
  readonly socket?: Omit<SocketOptions, "recovery"> | undefined
}

export interface Link {
  readonly model: ChannelModel
  /** Never rejects, and does not wait long for a silent broker. */
  readonly close: () => Promise<void>
  /** Ends it without a word. */
  readonly destroy: () => void
}

/** Checks the options now, and connects on each call. Errors are only told to `onError`: a close follows each. */
export type Dial = (onError: (error: unknown) => void) => Promise<Link>

export const dialer = ({ connection, socket }: ConnectionOptions): Dial => {
  const target = Redacted.isRedacted(connection) ? Redacted.value(connection as Redacted.Redacted<string>) : connection
  const isValid =
    typeof target === "string" ? /^amqps?:\/\//i.test(target) && URL.canParse(target) : target instanceof Object
  if (!isValid) throw new TypeError("connection must be an amqp:// or amqps:// URL, or amqplib's object form of one")

  return async (onError) => {
    const cut = new AbortController()
    // With Nagle's algorithm, a lone ack or publish can wait 40 ms.
    const options = { noDelay: true, timeout: patience, ...socket, signal: cut.signal }
    const model = await connect(target as string | Options.Connect, options)
    model.on("error", onError)
    const destroy = (): void => cut.abort()
    // Not at once: amqplib closes a lost connection's channels first, and a close asked for then is never answered.
    const close = (): Promise<void> => bestEffort(Promise.resolve().then(() => model.close())).then(destroy)
    return { model, close, destroy }
  }
}

/** AMQP's limit for a routing key, a queue's name and a message's id. */
export const fitsShortString = (text: string): boolean => Buffer.byteLength(text) <= 255
