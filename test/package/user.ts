// A user's program, compiled and run against the installed package with only `effect` beside it.
import { Effect, Schema } from "effect"
import { Envelope, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as MemoryStorage from "effect-idempotency/memory"
import * as QueueTier from "effect-idempotency/queue"
import assert from "node:assert/strict"

const runs: Array<string> = []
const record = (label: string) => Effect.sync(() => runs.push(label))

const onMessage = QueueTier.withIdempotency(
  (message: Envelope.Envelope<string>) => Effect.asVoid(record(message.payload)),
  { subscriber: "billing" }
)
const onEvent = EventTier.withIdempotency((_message: { id: string }) => Effect.asVoid(record("event")), {
  name: "email"
})
const onCommand = CommandTier.withIdempotency(
  (_message: { idempotencyKey: string; user: string }) => record("command"),
  {
    name: "pay",
    principal: (command) => command.user,
    success: Schema.Number
  }
)

const program = Effect.gen(function* () {
  const message = yield* Envelope.make("queue")
  const deliver = Effect.all([
    record("guard").pipe(withIdempotency({ name: "charge", key: "o-1", success: Schema.Number })),
    onMessage(message),
    onEvent({ id: "e-1" }),
    onCommand({ idempotencyKey: "c-1", user: "u-1" })
  ])
  const answers: Array<[number, void, void, number]> = yield* Effect.all([deliver, deliver])
  assert.deepEqual(answers, [
    [1, undefined, undefined, 4],
    [1, undefined, undefined, 4]
  ])
  assert.deepEqual(runs, ["guard", "queue", "event", "command"])
})

await Effect.runPromise(Effect.provide(program, MemoryStorage.layer()))
