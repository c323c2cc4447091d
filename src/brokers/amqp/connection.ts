import { type ChannelModel, connect, type Options, type SocketOptions } from "amqplib"
import * as Effect from "effect/Effect"
import * as Redacted from "effect/Redacted"
import type * as Scope from "effect/Scope"
import { once } from "node:events"
import { bestEffort, patience } from "../shared/patience.js"

/** Where RabbitMQ is. */
export interface ConnectionOptions {
  /** An `amqp://` or `amqps://` URL, or amqplib's object form of one. The Layer connects, and reconnects, by itself. */
  readonly connection: string | Redacted.Redacted<string> | Options.Connect
  /** amqplib's socket options, such as TLS certificates. */
  readonly socket?: Omit<SocketOptions, "recovery"> | undefined
}

export interface Link {
  readonly model: ChannelModel
  /** Ends it without a word. */
  readonly destroy: () => void
}

/** Checks the options now, and connects on each call. Errors are only told to `onError`: a close follows each. */
export type Dial = (onError: (error: unknown) => void) => Effect.Effect<Link, unknown, Scope.Scope>

export const dialer = ({ connection, socket }: ConnectionOptions): Dial => {
  const target = Redacted.isRedacted(connection) ? Redacted.value(connection as Redacted.Redacted<string>) : connection
  const isValid =
    typeof target === "string" ? /^amqps?:\/\//i.test(target) && URL.canParse(target) : target instanceof Object
  if (!isValid) throw new TypeError("connection must be an amqp:// or amqps:// URL, or amqplib's object form of one")

  const open = async (onError: (error: unknown) => void): Promise<Link> => {
    const cut = new AbortController()
    // With Nagle's algorithm, a lone ack or publish can wait 40 ms.
    const options = { noDelay: true, timeout: patience, ...socket, signal: cut.signal }
    const model = await connect(target as string | Options.Connect, options)
    return { model: model.on("error", onError), destroy: () => cut.abort() }
  }
  // A close that is asked for while the connection is being lost is never answered, but the event still comes.
  const close = ({ destroy, model }: Link): Effect.Effect<unknown> =>
    bestEffort(() => Promise.race([once(model, "close"), model.close()])).pipe(Effect.map(destroy))
  return (onError) => Effect.tryPromise(() => open(onError)).pipe(Effect.acquireRelease(close))
}

/** AMQP's limit for a routing key, a queue's name and a message's id. */
export const fitsShortString = (text: string): boolean => Buffer.byteLength(text) <= 255
