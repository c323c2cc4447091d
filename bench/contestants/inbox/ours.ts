import { SqlClient } from "@effect/sql/SqlClient"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as ManagedRuntime from "effect/ManagedRuntime"
import type { Storage } from "effect-idempotency"
import * as Inbox from "effect-idempotency/inbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import type { Open } from "../../harness/contestant.js"
import { fibers } from "../../harness/fibers.js"
import type { Meter } from "../../harness/workload.js"
import { Workload } from "../../harness/workload.js"
import { pgClientLayer } from "../layers.js"
import { audited, insertEntries, insertEntry } from "./ledger.js"

const batchSize = 100

interface Message {
  readonly id: string
  readonly order: number
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const runtime = ManagedRuntime.make(Layer.provideMerge(PostgresStorage.layer(), await pgClientLayer(setting)))
  const sql = await runtime.runPromise(SqlClient)
  const messageOf = (order: number): Message => ({ id: workload.key(order), order })
  const entryOf = ({ order }: Message): number => workload.charge(order).order

  const receive = Inbox.withIdempotency(
    (message: Message) => Effect.asVoid(Effect.suspend(() => sql.unsafe(insertEntry, [entryOf(message)]))),
    { name: "charge" }
  )
  const receiveAll = Inbox.batch(
    (unseen: ReadonlyArray<Message>) =>
      Effect.asVoid(Effect.suspend(() => sql.unsafe(insertEntries, [unseen.map(entryOf)]))),
    { name: "charge" }
  )

  // What @effect/sql itself costs: the floor's statements, with none of our code.
  if (setting.variant === "by-hand")
    await runtime.runPromise(sql`CREATE TABLE IF NOT EXISTS sql_markers (id text PRIMARY KEY)`)
  const byHand = (message: Message): Effect.Effect<unknown, unknown> =>
    sql`INSERT INTO sql_markers VALUES (${message.id}) ON CONFLICT DO NOTHING RETURNING 1`.pipe(
      Effect.flatMap((rows) => (rows.length === 0 ? Effect.void : sql.unsafe(insertEntry, [entryOf(message)]))),
      sql.withTransaction
    )
  const receiveOne = setting.variant === "by-hand" ? byHand : receive

  /** Fills a batch from the meter. Each message's latency is its batch's. */
  const receiveBatch = (meter: Meter, firstOrder: number) => {
    const messages = [messageOf(firstOrder)]
    const started = performance.now()
    for (let order; messages.length < batchSize && (order = meter.next()) >= 0;) messages.push(messageOf(order))
    return receiveAll(messages).pipe(
      Effect.flatMap((exits) => Effect.all(exits, { discard: true })),
      Effect.map(() => meter.stop(started))
    )
  }

  const drive = (meter: Meter): Promise<void> =>
    runtime.runPromise(
      setting.variant === "batch"
        ? fibers(meter, setting.concurrency, (order) => receiveBatch(meter, order))
        : fibers(
            meter,
            setting.concurrency,
            (order): Effect.Effect<unknown, unknown, Storage.Storage | PostgresStorage.PostgresStorage> =>
              receiveOne(messageOf(order))
          )
    )
  return audited(setting, {
    run: (phase, budget) => workload.measure(phase, budget, drive),
    close: () => runtime.dispose()
  })
}

export default open
