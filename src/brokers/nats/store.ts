import { type JetStreamClient, JetStreamApiError, type JetStreamPublishOptions } from "@nats-io/jetstream"

/** Publishes, and resolves once a stream has the message. */
export const store = async (
  js: JetStreamClient,
  subject: string,
  body: Uint8Array | string,
  options: Partial<JetStreamPublishOptions>
): Promise<void> => {
  const ack = await js.publish(subject, body, options)
  // The client takes any JSON reply for an ack, even one from an ordinary subscriber.
  if (typeof ack.stream !== "string" || typeof ack.seq !== "number") throw new Error("the reply was not a stream's ack")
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
