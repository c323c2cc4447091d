import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { checkText } from "../core/text.js"
import type { AnySchema } from "../guard/Options.js"
import { makeConsumer } from "./consumer/layer.js"
import type { Consumer, HandlingOptions, Received } from "./consumer/options.js"
import type { Transport } from "./consumer/Transport.js"

export type { Connection, Delivery, Intake, Progress, QueueCall, Redelivery, Transport } from "./consumer/Transport.js"
export { BrokerError } from "./shared/BrokerError.js"
export type { Consumer, HandlingOptions as ConsumerOptions, Received as Message }

/**
 * Consumes from a queue of your own, with all that the built-in consumers do: decoding, the guard or the inbox,
 * attempts, backoff, dead letters and draining. Check the transport with `transportContract` of the testing kit.
 *
 * @example
 * Consumer.layer(sqs(url), ({ payload }) => bill(payload), { subscriber: "billing", payload: Order })
 */
export const layer = <
  Raw,
  RT,
  Id extends string | undefined,
  A,
  I,
  RS,
  E,
  R,
  F extends AnySchema = never,
  Inbox extends boolean = false
>(
  transport: Transport<Raw, RT, Id>,
  handler: (message: Received<NoInfer<A>, Raw, Id>) => Effect.Effect<void, E, R>,
  options: HandlingOptions<Received<A, Raw, Id>, A, I, RS, F, Inbox>
): Consumer<Received<A, Raw, Id>, R | RS | Exclude<RT, Scope.Scope>, Inbox> => {
  if (typeof transport?.open !== "function") throw new TypeError("transport must have a name and an open function")
  checkText("The transport's name", transport.name)
  return makeConsumer(transport, handler, options)
}
