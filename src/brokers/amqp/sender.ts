import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Encoded } from "../../outbox/Publisher.js"
import { envelopeMark, type Sender } from "../shared/publisher.js"
import { type Dial, fitsShortString } from "./connection.js"
import { openConfirmChannel, type Outgoing } from "./ConfirmChannel.js"

// The envelope has them all, so one that AMQP has no room for is left out.
const ifShort = (name: string, text: string | undefined): object | undefined =>
  text !== undefined && fitsShortString(text) ? { [name]: text } : undefined

export const openSender = (dial: Dial, exchange: string): Effect.Effect<Sender, never, Scope.Scope> => {
  const toOutgoing = ({ body, correlationId, id, source, topic, traceparent }: Encoded): Outgoing => ({
    exchange,
    routingKey: topic,
    content: Buffer.from(body),
    properties: {
      persistent: true,
      contentType: "application/json",
      type: envelopeMark,
      headers: { traceparent },
      ...ifShort("messageId", id),
      ...ifShort("appId", source),
      ...ifShort("correlationId", correlationId)
    }
  })
  return Effect.map(openConfirmChannel(dial), (getChannel) => ({
    send: (messages) => Effect.flatMap(getChannel, ({ send }) => send(messages.map(toOutgoing))),
    probe: getChannel
  }))
}
