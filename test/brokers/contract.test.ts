import { Effect } from "effect"
import { transportContract } from "effect-idempotency/testing"
import { randomUUID } from "node:crypto"
import { describe, it } from "vitest"
import { memoryQueue, type QueueOptions } from "./memoryQueue.js"

const visibility = 4000

describe.concurrent.for<[string, QueueOptions["change"], boolean]>([
  ["a queue in memory", undefined, true],
  ["one that can put a message back", (_, putBack) => ({ putBack }), true],
  [
    "one with only the required members",
    () => ({ keepAlive: undefined, handBack: undefined, progress: undefined, redelivery: undefined }),
    false
  ]
])("%s", ([, change, keepsAlive]) => {
  const newQueue = Effect.sync(() => ({
    ...memoryQueue({ visibility, ...(change && { change }) }).underTest,
    redeliveryTimeout: keepsAlive ? (`${visibility} millis` as const) : undefined
  }))
  for (const { name, run } of transportContract(newQueue)) it(name, run)
})

describe.concurrent("a broken transport", () => {
  const nothing = () => Effect.void
  const processed = { skipped: false, message: undefined }

  it.for<[string, NonNullable<QueueOptions["change"]>, string, string]>([
    ["never acks", () => ({ ack: nothing }), "an ack removes it", "the pending count"],
    ["gives equal bodies one id", ({ body }) => ({ id: String(body) }), "an id of its own", "the runs"],
    ["garbles text", ({ raw }) => ({ body: Buffer.from(raw.body, "ascii") }), "unchanged", "the runs"],
    ["gives each delivery a new id", () => ({ id: randomUUID() }), "under the same id", "the second id"],
    ["acks on receipt", (it) => (Effect.runSync(it.ack(processed)), {}), "never settles", "the runs"],
    ["drops dead letters", ({ ack }) => ({ deadLetter: () => ack(processed) }), "dead letter", "the dead letters"],
    ["forgets failures", (_, putBack) => ({ putBack, progress: undefined }), "count of failures", "Expected the"],
    ["drops what it hands back", ({ ack }) => ({ handBack: () => ack(processed) }), "outlasted grace", "the runs"],
    ["keeps nothing alive", () => ({ keepAlive: nothing }), "while its handler runs", "Expected the"]
  ])("fails the contract if it %s", async ([, change, rule, complaint], { expect }) => {
    const newQueue = Effect.sync(() => ({
      ...memoryQueue({ visibility: 600, change }).underTest,
      redeliveryTimeout: "600 millis" as const
    }))
    const { run } = transportContract(newQueue, { timeout: "4 seconds" }).find(({ name }) => name.includes(rule))!
    await expect(run()).rejects.toThrow(complaint)
  })
})
