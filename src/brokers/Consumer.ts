import * as Chunk from "effect/Chunk"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { hasProperty } from "effect/Predicate"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { escapePart } from "../core/key.js"
import { checkText } from "../core/text.js"
import { list } from "../Storage.js"
import type { AnyHandler } from "../tiers/guardMessages.js"
import type { AnySchema } from "../guard/Options.js"
import { consume } from "./consumer/consume.js"
import { makeHandling } from "./consumer/handling.js"
import type { AnyOptions, Consumer, HandlingOptions, Received } from "./consumer/options.js"
import type { AnyTransport, Transport } from "./consumer/Transport.js"

export type { Connection, Delivery, Intake, Progress, QueueCall, Redelivery, Transport } from "./consumer/Transport.js"
export { BrokerError } from "./shared/BrokerError.js"
export type { Consumer, HandlingOptions as ConsumerOptions, Received as Message }

/**
 * Consumes from a queue of your own, with all that the built-in consumers do: decoding, the guard or the inbox,
 * attempts, backoff, dead letters and draining. Check the transport with `transportContract` of the testing kit.
 *
 * @example
 * Consumer.layer(sqs(url), ({ payload }) => bill(payload), { subscriber: "billing", payload: Order })
 */
export const layer = <
  Raw,
  RT,
  Id extends string | undefined,
  A,
  I,
  RS,
  E,
  R,
  F extends AnySchema = never,
  Inbox extends boolean = false
>(
  transport: Transport<Raw, RT, Id>,
  handler: (message: Received<NoInfer<A>, Raw, Id>) => Effect.Effect<void, E, R>,
  options: HandlingOptions<Received<A, Raw, Id>, A, I, RS, F, Inbox>
): Consumer<Received<A, Raw, Id>, R | RS | Exclude<RT, Scope.Scope>, Inbox> => {
  if (typeof transport?.open !== "function") throw new TypeError("transport must have a name and an open function")
  checkText("The transport's name", transport.name)
  const [queue, settings] = [transport as AnyTransport, options as object as AnyOptions]
  const handling = makeHandling(queue, handler as AnyHandler, settings)

  const inspect: Consumer<unknown, never, false>["inspect"] = (id) => {
    const prefix = (handling.namespace.key("-") as string).slice(0, -1)
    const wanted = [id, transport.idWithin?.(id) ?? id].map(escapePart)
    // An id that the broker made is stored as `<id>@<timestamp>`.
    const matches = (part: string): boolean =>
      wanted.includes(part) || wanted[0] === /^(\d+|repeat%3A.*)@\d+$/.exec(part)?.[1]
    return list({ prefix }).pipe(
      Stream.filter(({ key }) => matches(key.slice(key.lastIndexOf(":") + 1))),
      Stream.runCollect,
      Effect.map((entries) => [...new Map(Chunk.map(entries, (entry) => [entry.key, entry] as const)).values()])
    )
  }

  // No default would be right: one queue carries plain messages, and envelopes from any source or none.
  const keyOf = (message: unknown): string | undefined => {
    if (options.source !== undefined || hasProperty(message, "source") || hasProperty(message, "raw")) {
      return handling.keyOf(message)
    }
    throw new TypeError(
      "keyOf needs the message's source: an envelope's own (undefined if it has none), or for a plain message " +
        "bull/<queue>, nats/<stream>, amqp/<queue> or your transport's name. From an id alone, use inspect"
    )
  }

  // The Layer needs Storage, so it closes, and drains, before Storage does.
  const consuming = Layer.scopedDiscard(consume(queue, handling, settings))
  return Object.assign(consuming as Layer.Layer<never>, { keyOf, inspect })
}
