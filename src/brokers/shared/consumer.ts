import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { hasProperty } from "effect/Predicate"
import * as Runtime from "effect/Runtime"
import * as RuntimeFlags from "effect/RuntimeFlags"
import * as Stream from "effect/Stream"
import * as Tracer from "effect/Tracer"
import { escapePart } from "../../core/key.js"
import { withoutTransaction } from "../../compat/sqlContext.js"
import { list, Storage } from "../../Storage.js"
import { defaultLimits, readLimits } from "../../core/limits.js"
import { limitsOf } from "../../guard/policy.js"
import type { AnyHandler } from "../../tiers/guardMessages.js"
import { BrokerError, textOf } from "./BrokerError.js"
import { type Handling, makeHandling, type SignalOf } from "./handling.js"
import { Losses } from "./Losses.js"
import { Runner } from "./Runner.js"
import type { AnyOptions, Consumer } from "./types.js"

/** A broker's part of a consumer. */
export interface Adapter {
  /** The queue's name, for logs and spans. */
  readonly from: string
  /** Starts to feed the Runner. If it rejects, it has left nothing open. */
  readonly open: (runner: Runner, keyOf: Handling["keyOf"]) => Promise<Intake>
  /** The message's id inside an id that the broker shows, if they differ. */
  readonly idWithin?: (brokerId: string) => string | undefined
  /** Reads an error with which a handler steers the broker. */
  readonly signalOf?: SignalOf
}

/** A running adapter. It stops taking messages when `runner.closing` aborts. */
export interface Intake {
  /** Called once every handler has ended: settles what is left, and disconnects. */
  readonly close: () => Promise<unknown>
}

// Handlers outlive whatever built the Layer, so they take neither its span nor its transaction.
const detach = (runtime: Runtime.Runtime<unknown>): Runtime.Runtime<unknown> => {
  const context = Context.omit(Tracer.ParentSpan)(withoutTransaction(runtime.context))
  return Runtime.enableRuntimeFlag(Runtime.make({ ...runtime, context }), RuntimeFlags.Interruption)
}

/** Joins an adapter to a handler. The Layer needs Storage, so it closes, and drains, before Storage does. */
export const makeConsumer = <M, R, Inbox extends boolean>(
  adapter: Adapter,
  handler: (message: M) => Effect.Effect<unknown, unknown, unknown>,
  given: object
): Consumer<M, R, Inbox> => {
  const options = given as AnyOptions
  const handling = makeHandling(adapter.from, handler as AnyHandler, options, adapter.signalOf)
  readLimits(options, defaultLimits)

  const consume = Effect.gen(function* () {
    const storage = yield* Storage
    const { grace } = limitsOf(storage, options)
    const runner = new Runner(handling, new Losses(handling, storage), detach(yield* Effect.runtime<unknown>()))
    const open = Effect.tryPromise({
      try: () => adapter.open(runner, handling.keyOf),
      catch: (error) => new BrokerError({ message: `Cannot consume from ${adapter.from}: ${textOf(error)}` })
    })
    yield* Effect.acquireRelease(open, (intake) => Effect.promise(() => runner.drain(grace).then(intake.close)))
  })

  const inspect: Consumer<M, R, Inbox>["inspect"] = (id) => {
    const prefix = (handling.namespace.key("-") as string).slice(0, -1)
    const wanted = [id, adapter.idWithin?.(id) ?? id].map(escapePart)
    // An id that the broker made is stored as `<id>@<timestamp>`.
    const matches = (part: string): boolean =>
      wanted.includes(part) || wanted[0] === /^(\d+|repeat%3A.*)@\d+$/.exec(part)?.[1]
    return list({ prefix }).pipe(
      Stream.filter(({ key }) => matches(key.slice(key.lastIndexOf(":") + 1))),
      Stream.runCollect,
      Effect.map((entries) => [...new Map(Chunk.map(entries, (entry) => [entry.key, entry] as const)).values()])
    )
  }

  // No default would be right: one queue carries plain messages, and envelopes from any source or none.
  const keyOf = (message: unknown): string | undefined => {
    if (options.source !== undefined || hasProperty(message, "source") || hasProperty(message, "raw")) {
      return handling.keyOf(message)
    }
    throw new TypeError(
      "keyOf needs the message's source: an envelope's own (undefined if it has none), or for a plain message " +
        "bull/<queue>, nats/<stream> or amqp/<queue>. From an id alone, use inspect"
    )
  }

  const layer = Layer.scopedDiscard(consume) as Layer.Layer<never, BrokerError>
  return Object.assign(layer, { keyOf, inspect })
}
