import { type JetStreamClient, JetStreamApiError } from "@nats-io/jetstream"
import type { MsgHdrs } from "@nats-io/transport-node"
import { unavailable } from "../shared/publisher.js"

/** Publishes, and resolves once a stream has the message. */
export const store = async (
  js: JetStreamClient,
  subject: string,
  body: Uint8Array | string,
  options: { readonly headers: MsgHdrs; readonly msgID?: string }
): Promise<void> => {
  const ack = await js.publish(subject, body, options)
  // The client takes any JSON reply for an ack, even one from an ordinary subscriber.
  if (typeof ack.stream !== "string" || typeof ack.seq !== "number") throw new Error("the reply was not a stream's ack")
  if (ack.seq > 0) return
  if (options.msgID === undefined)
    throw unavailable("The stream answered with sequence 0, so it did not store the message")
  // A replicated stream can remember the id of a message that it refused, and would call every retry a duplicate.
  options.headers.delete("Nats-Msg-Id")
  return store(js, subject, body, { headers: options.headers })
}

/** A publish without an answer means an outage or a subject that no stream takes. Only the server can tell which. */
export const isUnrouted = async (js: JetStreamClient, subject: string): Promise<boolean> => {
  try {
    await (await js.jetstreamManager(false)).streams.find(subject)
    return false
  } catch (error) {
    return error instanceof JetStreamApiError && error.name === "StreamNotFoundError"
  }
}
