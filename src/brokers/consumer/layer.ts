import * as Chunk from "effect/Chunk"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { hasProperty } from "effect/Predicate"
import * as Stream from "effect/Stream"
import { escapePart } from "../../core/key.js"
import { list } from "../../Storage.js"
import type { AnyHandler } from "../../tiers/guardMessages.js"
import type { BrokerError } from "../shared/BrokerError.js"
import { consume } from "./consume.js"
import { makeHandling } from "./handling.js"
import type { AnyOptions, Consumer } from "./options.js"
import type { AnyTransport } from "./Transport.js"

/** Joins a transport to a handler. The Layer needs Storage, so it closes, and drains, before Storage does. */
export const makeConsumer = <M, R, Inbox extends boolean>(
  transport: AnyTransport,
  handler: (message: M) => Effect.Effect<unknown, unknown, unknown>,
  given: object
): Consumer<M, R, Inbox> => {
  const options = given as AnyOptions
  const handling = makeHandling(transport, handler as AnyHandler, options)

  const inspect: Consumer<M, R, Inbox>["inspect"] = (id) => {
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

  const layer = Layer.scopedDiscard(consume(transport, handling, options))
  return Object.assign(layer as Layer.Layer<never, BrokerError>, { keyOf, inspect })
}
