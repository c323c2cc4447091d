import { JetStreamApiError, type JetStreamClient, type JetStreamOptions } from "@nats-io/jetstream"
import { connect, type MsgHdrs, type NatsConnection, type NodeConnectionOptions } from "@nats-io/transport-node"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { bestEffort, patience } from "../shared/patience.js"
import { unavailable } from "../shared/publisher.js"

/** Where JetStream is. */
export interface ConnectionOptions {
  /** Options such as `{ servers }`, for a connection that never stops reconnecting; or an open one, which is left open. */
  readonly connection: NodeConnectionOptions | NatsConnection
  /** JetStream's `domain`, `apiPrefix` or `timeout`. */
  readonly jetstream?: JetStreamOptions | undefined
}

// By default the client gives up for good after ten tries, takes minutes to notice a dead link, and captures a stack
// trace for every publish.
const defaults = { maxReconnectAttempts: -1, ignoreAuthErrorAbort: true, pingInterval: 15_000, noAsyncTraces: true }

/** Closing the Scope sends what is buffered, and closes a connection of the Layer's own. */
export const link = ({ connection }: ConnectionOptions): Effect.Effect<NatsConnection, unknown, Scope.Scope> => {
  const opened =
    "publish" in connection
      ? Effect.succeed(connection)
      : Effect.acquireRelease(
          Effect.tryPromise(() => connect({ ...defaults, timeout: patience, ...connection })),
          (nats) => bestEffort(() => nats.close())
        )
  return Effect.tap(opened, (nats) => Effect.addFinalizer(() => bestEffort(() => nats.flush())))
}

/** The header that carries `envelopeMark`. */
export const typeHeader = "Idempotency-Type"

// The server closes the connection of a client whose protocol line passes 4,096 bytes.
const maxSubjectBytes = 1024

/** Whether a message can be published to this. */
export const isSubject = (subject: string): boolean =>
  Buffer.byteLength(subject) <= maxSubjectBytes &&
  !/\s/.test(subject) &&
  subject.split(".").every((token) => token !== "" && token !== "*" && token !== ">")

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
