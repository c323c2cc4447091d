import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { DurationInput } from "../../core/options.js"
import type { Metadata } from "../../Envelope.js"

/** A call to the queue. If it fails or outlasts the transport's `timeout`, that is logged and no message is lost. */
export type QueueCall = Effect.Effect<unknown, unknown>

/** How a consumer reaches one queue, which must deliver a message again until it is acked or dead-lettered. */
export interface Transport<Raw = unknown, R = never, Id extends string | undefined = string> {
  /** The queue's name in logs and spans. It is also the default `source`, which is part of the stored key. */
  readonly name: string
  /** Connects, or fails the Layer with `BrokerError`. The Scope closes once the messages are settled. */
  readonly open: (intake: Intake<Raw, Id>) => Effect.Effect<Connection, unknown, R | Scope.Scope>
  /** How long a `QueueCall` may take. Default 10 seconds. */
  readonly timeout?: DurationInput | undefined
  /** How long a message that has `putBack` waits for its next try in this process. Default 30 seconds. */
  readonly maxHold?: DurationInput | undefined
  /** While this many messages wait for their next try in this process, `receive` is not called. Default 1,000. */
  readonly maxWaiting?: number | undefined
  /** @internal The message's id inside an id that the broker shows, if they differ. */
  readonly idWithin?: (brokerId: string) => string | undefined
  /** @internal Reads an error with which a handler says that it has moved its message, or wants no retry. */
  readonly signalOf?: (error: unknown) => { readonly _tag: "Moved" | "GiveUp"; readonly error: Error } | undefined
}

/** What the consumer gives its transport. */
export interface Intake<Raw = unknown, Id extends string | undefined = string> {
  /** Hands a message to the consumer, and returns at once. Messages start in the order of these calls. */
  readonly deliver: (delivery: Delivery<Raw, Id>) => void
  /** How many handlers run at once, for a queue that pushes messages up to a limit. */
  readonly concurrency: number
  /** Logs trouble. Each `what` is logged at most once in ten seconds. */
  readonly warn: (what: string, error: unknown) => void
  /** @internal Storage dies with this process, so only the broker can count the workers that a message kills. */
  readonly needsBrokersCount: boolean
  /** @internal Forgets the crashes of a message that the queue has dead-lettered. */
  readonly clearCrashes: (redelivery: Redelivery | undefined) => void
  /** @internal */
  readonly keyOf: (message: unknown) => string | undefined
}

/** An open transport. */
export interface Connection {
  /**
   * Waits for up to `max` messages, and delivers them. It is called again whenever there is room, after a pause if it
   * failed, and is interrupted when the Layer starts to close. If the queue pushes its messages, it may run for ever.
   */
  readonly receive: (max: number) => Effect.Effect<unknown, unknown>
  /** Tells a queue that pushes its messages to send no more, because the Layer starts to close. */
  readonly stop?: (() => QueueCall) | undefined
  /** How often each unsettled message's `keepAlive` is called. Default 5 seconds. */
  readonly keepAliveInterval?: DurationInput | undefined
}

/** How far a message has come. */
export interface Progress {
  /** How many of its runs have failed. */
  readonly failures: number
  /** Milliseconds until its next try. */
  readonly wait: number
}

/** What a queue knows of a message that was delivered before. */
export interface Redelivery {
  /** The same in every delivery of this message, and different for every other. */
  readonly identity: string
  /** @internal How often a worker vanished with it, running or waiting, on a broker that can tell. */
  readonly lost?: number
  /** @internal Runs before each try. */
  readonly beforeTry?: Effect.Effect<unknown>
}

/** One delivery of a message, and the ways to settle it. */
export interface Delivery<Raw = unknown, Id extends string | undefined = string> {
  /** The same in every delivery of this message, and different for every other. */
  readonly id: Id
  /** Text or bytes, or the `value` where the client has parsed the JSON. */
  readonly body: string | Uint8Array | { readonly value: unknown }
  /** The client's own message, for the handler. */
  readonly raw: Raw
  /** Removes the message from the queue. `skipped` is true if it was a duplicate. */
  readonly ack: (processed: { readonly skipped: boolean; readonly message: unknown }) => QueueCall
  /** Stores the message where an operator will find it, and only then removes it. If this fails, it is called again. */
  readonly deadLetter: (reason: string) => QueueCall
  /** Puts off the queue's redelivery, as by extending a visibility timeout. Default: the message may come again. */
  readonly keepAlive?: (() => QueueCall) | undefined
  /** Lets another worker have it now, because the Layer closes. Default: the queue delivers it again in its own time. */
  readonly handBack?: (() => QueueCall) | undefined
  /** Returns it to the queue, so that its next delivery has this `progress`. Default: it waits in this process. */
  readonly putBack?: ((progress: Progress, reason: string | undefined) => QueueCall) | undefined
  /** What `putBack` was given, less any of the `wait` that has passed in the queue. */
  readonly progress?: Progress | undefined
  /** Set it on every delivery but the first. Without it, a message that kills its worker is never dead-lettered. */
  readonly redelivery?: Redelivery | undefined
  /** What the queue says of a message that is not an envelope, such as its `traceparent`. */
  readonly metadata?: Metadata | undefined
  /** Reads the body as an envelope, whatever the consumer's `format`. */
  readonly isEnvelope?: boolean | undefined
  /** True once the queue has taken the message back. The consumer then neither tries it again nor settles it. */
  readonly isLost?: (() => boolean) | undefined
  /** @internal The message's own limit, in place of the consumer's. */
  readonly attempts?: number | undefined
  /** @internal The id under which release 0.1.0 may have recorded it, and when it was made, in epoch milliseconds. */
  readonly former?: { readonly id: string; readonly sentAt: number } | undefined
  /** @internal Its handler has moved it, and ended with the error that tells the broker so. */
  readonly onMoved?: (error: Error) => void
  /** @internal Called with 1 when it first waits for a try, and then with -1 when the consumer is done with it. */
  readonly onWaiting?: (change: number) => void
  /** @internal Whether later messages cannot be delivered until this one is put back. */
  readonly isInTheWay?: () => boolean
}

export type AnyTransport = Transport<unknown, unknown, string | undefined>
export type AnyDelivery = Delivery<unknown, string | undefined>
