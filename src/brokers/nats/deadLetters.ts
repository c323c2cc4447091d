import { DiscardPolicy, JetStreamApiError, type JetStreamClient, type JsMsg, StorageType } from "@nats-io/jetstream"
import { headers, InvalidArgumentError, type MsgHdrs } from "@nats-io/transport-node"
import { Unavailable } from "../../outbox/Publisher.js"
import { isUnrouted, store } from "./connection.js"

// A `Nats-` header is an order to the server, such as an expected sequence.
const ownHeaders = (message: JsMsg): MsgHdrs => {
  const own = headers()
  for (const [name, values] of message.headers ?? []) {
    if (!/^nats-/i.test(name)) for (const value of values) own.append(name, value)
  }
  return own
}

const nameInUse = 10058
// The account wants a max_bytes, allows only a smaller one, or has too little disk or memory left to reserve.
const refusalsOfSize = new Set([10113, 10122, 10047, 10028])
const largestLimit = 64 * 2 ** 20

/** No limit, and then ever smaller ones. The account reserves a limit in full, so none is above the source stream's. */
const limitsToTry = (sourceLimit: number): Array<number> => {
  const largest = Math.min(sourceLimit > 0 ? sourceLimit : Infinity, largestLimit)
  return [-1, ...Array.from({ length: 12 }, (_, halvings) => Math.ceil(largest / 2 ** halvings))]
}

/** Makes the default dead-letter stream, within the account's limits. Once full, it refuses new letters. */
const addStream = async (js: JetStreamClient, stream: string): Promise<void> => {
  const { streams } = await js.jetstreamManager(false)
  const source = (await streams.info(stream)).config
  const config = { name: `${stream}_DEAD_LETTERS`, subjects: [`dead-letters.${stream}.*`], discard: DiscardPolicy.New }
  let refusal: unknown
  // An account may have no disk at all.
  for (const storage of new Set([StorageType.File, source.storage])) {
    for (const max_bytes of limitsToTry(source.max_bytes)) {
      try {
        return void (await streams.add({ ...config, num_replicas: source.num_replicas, storage, max_bytes }))
      } catch (error) {
        const code = error instanceof JetStreamApiError ? error.code : 0
        if (code === nameInUse) return
        if (!refusalsOfSize.has(code)) throw error
        refusal = error
      }
    }
  }
  throw refusal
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
    if (error instanceof Unavailable || !(await isUnrouted(js, subject))) throw error
    if (chosen !== undefined) throw new Error(`no stream takes the subject ${JSON.stringify(subject)}`)
    await addStream(js, stream)
    await copy()
  }
  // Servers before 2.10.4 ignore a term that gives a reason.
  message.term()
}
