import { connect, type NatsConnection, type NodeConnectionOptions } from "@nats-io/transport-node"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { bestEffort, patience } from "../shared/patience.js"

/** Options for a connection of the Layer's own, such as `{ servers }`; or an open connection, which is left open. */
export type Connection = NodeConnectionOptions | NatsConnection

export const checkConnection = (connection: Connection): Connection => {
  if (typeof connection === "object" && connection !== null) return connection
  throw new TypeError("connection must be NATS connection options, such as { servers }, or an open connection")
}

// By default the client gives up for good after ten tries, takes minutes to notice a dead link, and captures a stack
// trace for every publish.
const defaults = { maxReconnectAttempts: -1, ignoreAuthErrorAbort: true, pingInterval: 15_000, noAsyncTraces: true }

/** Closing the Scope sends what is buffered, and closes a connection of the Layer's own. */
export const link = (connection: Connection): Effect.Effect<NatsConnection, unknown, Scope.Scope> => {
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
