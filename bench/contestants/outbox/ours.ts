import { SqlClient } from "@effect/sql/SqlClient"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as ManagedRuntime from "effect/ManagedRuntime"
import * as Schema from "effect/Schema"
import * as Outbox from "effect-idempotency/outbox"
import type { Open } from "../../harness/contestant.js"
import { pgClientLayer } from "../layers.js"
import { relayContestant } from "./drain.js"

const Order = Schema.Struct({ order: Schema.Number })

type Send = (message: Outbox.Encoded) => "confirmed"

/** As the broker adapters publish: a batch at a time. */
const inBatches = (send: Send): Layer.Layer<Outbox.Publisher> =>
  Layer.succeed(Outbox.Publisher, { publish: (messages) => Effect.sync(() => messages.map(send)) })

const oneByOne = (send: Send): Layer.Layer<Outbox.Publisher> =>
  Outbox.layerPublisher((message) => Effect.sync(() => send(message)))

const open: Open = async (setting) => {
  const runtime = ManagedRuntime.make(Layer.provideMerge(Outbox.layer({ source: null }), await pgClientLayer(setting)))
  const { context } = await runtime.runtime()
  const sql = await runtime.runPromise(SqlClient)
  const publisher = setting.variant === "one-by-one" ? oneByOne : inBatches
  let orderOf = new Map<string, number>()
  return relayContestant({
    fill: async (count) => {
      const messages = Array.from({ length: count }, (_, order) => ({ topic: "publish", payload: { order } }))
      const envelopes = await runtime.runPromise(sql.withTransaction(Outbox.enqueue(Order, messages)))
      orderOf = new Map(envelopes.map(({ id, payload }) => [id, payload.order]))
      await runtime.runPromise(sql`ANALYZE idempotency_outbox`)
    },
    start: async (deliver) => {
      const send: Send = ({ id }) => {
        deliver(orderOf.get(id) ?? -1)
        return "confirmed"
      }
      const relay = ManagedRuntime.make(
        Layer.provide(Outbox.layerRelay(), [publisher(send), Layer.succeedContext(context)])
      )
      await relay.runtime()
      return () => relay.dispose()
    },
    hasUnsent: async () => (await runtime.runPromise(Outbox.backlog)).size > 0,
    close: () => runtime.dispose()
  })
}

export default open
