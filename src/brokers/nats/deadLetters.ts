import type { JetStreamClient, JsMsg } from "@nats-io/jetstream"
import { headers, InvalidArgumentError, type MsgHdrs } from "@nats-io/transport-node"
import { isUnrouted, store } from "./store.js"

// A `Nats-` header is an order to the server, such as an expected sequence.
const ownHeaders = (message: JsMsg): MsgHdrs => {
  const own = headers()
  for (const [name, values] of message.headers ?? []) {
    if (!/^nats-/i.test(name)) for (const value of values) own.append(name, value)
  }
  return own
}

/** JetStream has no dead-letter queue, so this copies a message to a stream and only then ends its deliveries. */
export const deadLetter = async (
  js: JetStreamClient,
  chosen: string | undefined,
  message: JsMsg,
  reason: string
): Promise<void> => {
  const { consumer, stream } = message.info
  const subject = chosen ?? `dead-letters.${stream}.${consumer}`
  const noted = ownHeaders(message)
  noted.set("Idempotency-Error", reason)
  noted.set("Idempotency-Subject", message.subject)
  if (message.headers?.has("Nats-Msg-Id")) noted.set("Idempotency-Msg-Id", message.headers.get("Nats-Msg-Id"))
  const msgID = encodeURIComponent(`${stream}.${consumer}.${message.seq}.${message.timestampNanos}`)
  const copy = (): Promise<void> =>
    store(js, subject, message.data, { headers: noted, msgID }).catch((error: unknown) => {
      if (!(error instanceof InvalidArgumentError)) throw error
      // So close to max_payload that the notes do not fit. The reason is in the log.
      return store(js, subject, message.data, { headers: ownHeaders(message) })
    })

  try {
    await copy()
  } catch (error) {
    if (!(await isUnrouted(js, subject))) throw error
    if (chosen !== undefined) throw new Error(`no stream takes the subject ${JSON.stringify(subject)}`)
    const { streams } = await js.jetstreamManager(false)
    const { num_replicas } = (await streams.info(stream)).config
    await streams.add({ name: `${stream}_DEAD_LETTERS`, subjects: [`dead-letters.${stream}.*`], num_replicas })
    await copy()
  }
  // Servers before 2.10.4 ignore a term that gives a reason.
  message.term()
}
