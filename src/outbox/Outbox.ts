import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import * as Tracer from "effect/Tracer"
import { withoutTransaction } from "../compat/sqlContext.js"
import { makeStore } from "./postgres/store.js"
import type { Publisher } from "./Publisher.js"
import { type RelayOptions, relaySettingsOf } from "./relay/options.js"
import { startRelay } from "./relay/relay.js"
import { Outbox } from "./service.js"

export { InvalidMessage, type Message } from "./encode.js"
export { enqueue, type EnqueueError, enqueueWith, type Execute, NoTransaction, type Statement } from "./enqueue.js"
export { backlog, type Chosen, discard, listParked, type Page, type Parked, redrive } from "./operate.js"
export { type Encoded, layerPublisher, type Outcome, Publisher, Unavailable, Unsendable } from "./Publisher.js"
export { metrics } from "./relay/report.js"
export type { RelayOptions }
export { type EnqueueOptions, layer, migrationSql, type Options, Outbox } from "./service.js"
export type { Backlog } from "./Store.js"

/**
 * Publishes what was enqueued under the `source` of `Outbox.layer`, at least once each, for as long as the Layer lives.
 * Run as many as you like, in any processes. It holds no connection while it waits for the broker. It dies at start if
 * the role lacks a privilege, and after that never fails: it logs, backs off and carries on.
 */
export const layerRelay = (options: RelayOptions = {}): Layer.Layer<never, never, Outbox | Publisher> =>
  Effect.gen(function* () {
    const settings = relaySettingsOf(options)
    const outbox = yield* Outbox
    yield* Effect.orDie(outbox.mayRelay)
    yield* startRelay(makeStore(outbox, settings), settings)
  }).pipe(
    // The relay outlives whatever transaction or span it was started in.
    Effect.mapInputContext((context: Context.Context<Outbox | Publisher | Scope.Scope>) =>
      Context.omit(Tracer.ParentSpan)(withoutTransaction(context))
    ),
    Layer.scopedDiscard
  )
