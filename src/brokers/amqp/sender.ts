import type { Encoded } from "../../outbox/Publisher.js"
import { envelopeMark, type Sender } from "../shared/publisher.js"
import { type Dial, fitsShortString } from "./connection.js"
import { type Outgoing, Outlet } from "./Outlet.js"

// The envelope has them all, so one that AMQP has no room for is left out.
const ifShort = (name: string, text: string | undefined): object | undefined =>
  text !== undefined && fitsShortString(text) ? { [name]: text } : undefined

export const openSender = (dial: Dial, exchange: string): Sender => {
  const outlet = new Outlet(dial)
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
  return {
    send: (messages, givenUp) => outlet.send(messages.map(toOutgoing), givenUp),
    probe: () => outlet.ready(),
    close: () => outlet.close()
  }
}
