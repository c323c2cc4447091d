import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as ManagedRuntime from "effect/ManagedRuntime"
import * as Schema from "effect/Schema"
import type { Setting } from "../../harness/contestant.js"
import { storageLayer } from "../layers.js"

const Order = Schema.Struct({ order: Schema.Number })

export interface Handling {
  readonly handler: (message: { readonly payload: typeof Order.Type }) => Effect.Effect<void>
  readonly options: { readonly subscriber: string; readonly payload: typeof Order; readonly concurrency: number }
}

type Storage = Layer.Layer.Success<Awaited<ReturnType<typeof storageLayer>>>
type Guarded = (queue: string, handling: Handling) => Promise<Layer.Layer<never, unknown, Storage>>

/** Our consumers, one after another, on one Storage. The `memory` variant shows the adapter without Redis's round trips. */
export const open = async (setting: Setting, { guarded }: { readonly guarded: Guarded }) => {
  const storage = ManagedRuntime.make(
    await storageLayer(setting.variant === "memory" ? { ...setting, store: "memory" } : setting)
  )
  const { context } = await storage.runtime()
  const options = { subscriber: "bench", payload: Order, concurrency: setting.concurrency }
  const consume = async (queue: string, deliver: (order: number) => void) => {
    const layer = await guarded(queue, { handler: ({ payload }) => Effect.sync(() => deliver(payload.order)), options })
    const consumer = ManagedRuntime.make(Layer.provide(layer, Layer.succeedContext(context)))
    await consumer.runtime()
    return () => consumer.dispose()
  }
  return { consume, close: () => storage.dispose() }
}
