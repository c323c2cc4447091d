import { jetstream, JetStreamApiError, type JetStreamClient } from "@nats-io/jetstream"
import { headers, InvalidArgumentError } from "@nats-io/transport-node"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import { type Encoded, type Outcome, Unavailable } from "../../outbox/Publisher.js"
import { brokerId, envelopeMark, type Sender, unavailable, unsendable } from "../shared/publisher.js"
import type { Open } from "../shared/reopening.js"
import { type ConnectionOptions, isSubject, isUnrouted, link, store, typeHeader } from "./connection.js"

// The stream's limits on a message's size and on its headers' size. Any other refusal, such as an account at its quota
// or a sealed stream, would meet every message.
const faultsOfMessage = new Set([10054, 10097])

const sendAll = (js: JetStreamClient, messages: ReadonlyArray<Encoded>): Promise<Array<Outcome>> => {
  const unrouted = new Map<string, Promise<boolean>>()

  const explain = async (topic: string, error: unknown): Promise<Outcome> => {
    if (error instanceof Unavailable) return error
    // Over the server's max_payload.
    if (error instanceof InvalidArgumentError) return unsendable(error.message)
    if (error instanceof JetStreamApiError)
      return faultsOfMessage.has(error.code) ? unsendable(error.message) : unavailable(error)
    if (!unrouted.has(topic)) unrouted.set(topic, isUnrouted(js, topic))
    return (await unrouted.get(topic))
      ? unsendable(`No stream takes the subject ${JSON.stringify(topic)}`)
      : unavailable(error)
  }

  const sendOne = async (message: Encoded): Promise<Outcome> => {
    const { body, topic, traceparent } = message
    if (!isSubject(topic)) return unsendable(`${JSON.stringify(topic)} is not a subject that can be published to`)
    const head = headers()
    head.set(typeHeader, envelopeMark)
    if (traceparent !== undefined && !/[\r\n]/.test(traceparent)) head.set("traceparent", traceparent)
    // A stream drops repeats across all of its subjects.
    const msgID = `${brokerId(message)}@${encodeURIComponent(topic)}`
    try {
      await store(js, topic, body, { headers: head, msgID })
      return "confirmed"
    } catch (error) {
      return explain(topic, error)
    }
  }
  return Promise.all(messages.map(sendOne))
}

export const openSender = (options: ConnectionOptions): Open<Sender> =>
  Effect.fnUntraced(function* (lost) {
    const nats = yield* link(options)
    const closed = yield* Deferred.make<never, string>()
    void nats.closed().then(() => {
      if (nats !== options.connection) lost()
      Deferred.unsafeDone(closed, Effect.fail("The connection to NATS closed"))
    })
    // The server answers a ping after all that came before it. The client fails one when it reconnects, but not when it closes.
    const flush = Effect.tryPromise(() => nats.flush())
    const js = jetstream(nats, options.jetstream)
    return {
      send: (messages) => Effect.tryPromise(() => sendAll(js, messages)),
      probe: Effect.raceFirst(flush, closed)
    }
  })
