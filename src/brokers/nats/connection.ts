import { connect, type NatsConnection, type NodeConnectionOptions } from "@nats-io/transport-node"
import { bestEffort, patience } from "../shared/promises.js"

/** Options for a connection of the Layer's own, such as `{ servers }`; or an open connection, which is left open. */
export type Connection = NodeConnectionOptions | NatsConnection

export interface Link {
  readonly nats: NatsConnection
  /** Sends what is buffered, and closes a connection of the Layer's own. */
  readonly close: () => Promise<unknown>
}

export const checkConnection = (connection: Connection): Connection => {
  if (typeof connection === "object" && connection !== null) return connection
  throw new TypeError("connection must be NATS connection options, such as { servers }, or an open connection")
}

export const link = async (connection: Connection): Promise<Link> => {
  if ("publish" in connection) return { nats: connection, close: () => bestEffort(connection.flush()) }
  // By default the client gives up for good after ten tries, and takes minutes to notice a dead link.
  const nats = await connect({
    maxReconnectAttempts: -1,
    ignoreAuthErrorAbort: true,
    pingInterval: 15_000,
    timeout: patience,
    // A stack trace for every publish, which nothing here reads.
    noAsyncTraces: true,
    ...connection
  })
  return { nats, close: () => bestEffort(nats.flush()).then(() => bestEffort(nats.close())) }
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
