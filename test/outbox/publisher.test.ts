import { Effect } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { expect, inject, it, vi } from "vitest"
import { backlogIs, eventually, freshTable, makeBroker, query, send, startRelay, withOutbox } from "./harness.js"

const url = inject("postgresUrl")

it("gives one dedupeId to every attempt of a row, and another to each row, even in a table made anew", async () => {
  const table = freshTable()
  const offered: Array<string | undefined> = []
  for (const _ of ["first", "made anew"]) {
    const sendTwice = () =>
      Effect.gen(function* () {
        const broker = makeBroker(({ dedupeId }) =>
          offered.push(dedupeId) % 2 === 1 ? Effect.fail("down") : Effect.void
        )
        yield* startRelay(broker.layer)
        for (const id of ["m", "m"]) yield* Effect.zipRight(send(id), backlogIs(0))
      }).pipe(Effect.scoped, Effect.zipRight(query(`DROP TABLE ${table}`)))
    await withOutbox(url, sendTwice, { table })
  }
  const distinct = [...new Set(offered)]
  expect(distinct).toEqual(Array(4).fill(expect.stringMatching(/^[\da-z-]{1,36}$/)))
  expect(offered).toEqual(distinct.flatMap((id) => [id, id]))
})

it("parks a message that another installed copy of this package calls Unsendable", async () => {
  vi.resetModules()
  const other = await import("effect-idempotency/outbox")
  expect(other.Unsendable).not.toBe(Outbox.Unsendable)
  await withOutbox(url, () =>
    Effect.gen(function* () {
      const broker = makeBroker(() => Effect.fail(new other.Unsendable({ message: "too large" })))
      yield* send("m")
      yield* startRelay(broker.layer, { maxAttempts: 1, minBackoff: "5 millis", pollInterval: "20 millis" })
      yield* eventually(Effect.map(Outbox.backlog, ({ parked }) => parked > 0 || broker.offered.length > 1))
      expect(yield* Outbox.listParked()).toMatchObject([{ id: "m", error: "too large" }])
    })
  )
})
