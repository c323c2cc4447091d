// Handles a list of messages, and prints "stopped" when it has reached the point at which it waits to be killed.
import { Effect, Layer, Schema } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import * as Outbox from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { once } from "node:events"
import { client, messages, patient, query } from "../../tiers/inbox/harness.js"

const [url, name, form, stopAt, ...ids] = process.argv.slice(2)
const say = (word: string) => Effect.sync(() => console.log(word))
const reach = (point: string) => (point === stopAt ? Effect.zipRight(say("stopped"), Effect.never) : Effect.void)

const handle = (unseen: ReadonlyArray<{ id: string }>) =>
  Effect.gen(function* () {
    const given = unseen.map(({ id }) => id)
    yield* query(`INSERT INTO ${name}_ledger SELECT unnest($1::text[])`, given)
    yield* reach("after the write")
    const events = given.flatMap((id) => [`${id} billed`, `${id} booked`])
    yield* Outbox.enqueue(
      Schema.String,
      events.map((payload) => ({ topic: "t", payload }))
    )
    yield* reach("before the commit")
  })

const single = Inbox.withIdempotency((message: { id: string }) => handle([message]), { name })
const deliver =
  form === "batch"
    ? Effect.flatMap(Inbox.batch(handle, { name })(messages(...ids)), Effect.all)
    : Effect.forEach(messages(...ids), single, { concurrency: "unbounded" })

const layer = Layer.merge(
  PostgresStorage.layer({ table: name, ...patient }),
  Outbox.layer({ source: null, table: `${name}_out` })
)

await say("ready").pipe(
  Effect.zipRight(Effect.promise(() => once(process.stdin, "data"))),
  Effect.zipRight(deliver),
  Effect.zipRight(reach("after the commit")),
  Effect.provide(Layer.provideMerge(layer, client(url, { applicationName: name }))),
  Effect.runPromise
)
process.stdin.destroy()
