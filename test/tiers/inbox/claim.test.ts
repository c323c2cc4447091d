import { Effect, Exit, Fiber } from "effect"
import { claim } from "effect-idempotency"
import { transaction } from "effect-idempotency/postgres"
import { describe, expect, it } from "vitest"
import { entries as ways } from "./contract.js"
import { defectOf, makeGate } from "./harness.js"
import { scenario } from "./scenario.js"

const claimed = (name: string, key: string, options = {}) =>
  Effect.filterOrDieMessage(claim({ name, key, transaction, ...options }), (got) => got._tag === "Claimed", "replayed")

describe("claim in its own transaction", () => {
  it(
    "rolls back when its Scope closes unconfirmed, or is interrupted",
    scenario(function* ({ entries, markers, name, write }) {
      const work = Effect.zipRight(claimed(name, "k", { wait: "0 millis" }), write("a"))
      yield* Effect.scoped(work)
      const gate = makeGate()
      const fiber = yield* Effect.fork(Effect.scoped(Effect.zipRight(work, gate.pass)))
      yield* gate.reached
      yield* Fiber.interrupt(fiber)
      expect([yield* entries, yield* markers]).toEqual([[], []])
      yield* ways.claim("k", write("b"), { name, wait: "0 millis" })
      expect(yield* entries).toEqual(["b"])
    })
  )

  it(
    "commits at confirm, whatever follows in its Scope, and confirms only once",
    scenario(function* ({ entries, name, write }) {
      const work = Effect.gen(function* () {
        const { confirm } = yield* claimed(name, "k")
        yield* write("a")
        yield* confirm()
        expect(yield* entries).toEqual(["a"])
        expect(yield* defectOf(confirm())).toMatch(/already/)
        return yield* Effect.fail("later")
      })
      expect(yield* Effect.flip(Effect.scoped(work))).toBe("later")
      yield* ways.claim("k", write("b"), { name })
      expect(yield* entries).toEqual(["a"])
    })
  )

  it(
    "keeps SQL that follows the confirm out of the transaction that has the connection next",
    scenario(
      function* ({ entries, name, write }) {
        const [confirmed, stranger] = [makeGate(), makeGate()]
        const work = Effect.gen(function* () {
          yield* (yield* claimed(name, "k")).confirm()
          yield* confirmed.pass
          yield* write("after")
        })
        const first = yield* Effect.fork(Effect.scoped(work))
        yield* confirmed.reached
        const second = yield* Effect.fork(
          ways.inbox("j", Effect.zipRight(stranger.pass, Effect.fail("busy")), { name })
        )
        yield* stranger.reached
        yield* confirmed.open
        yield* entries
        yield* stranger.open
        yield* Fiber.await(second)
        yield* Fiber.join(first)
        expect(yield* entries).toEqual(["after"])
      },
      { client: { maxConnections: 1 } }
    )
  )

  it(
    "allows another claim in the Scope once the first is confirmed",
    scenario(function* ({ entries, name, write }) {
      const step = (key: string) =>
        Effect.flatMap(claimed(name, key), ({ confirm }) => Effect.zipRight(write(key), confirm()))
      yield* Effect.scoped(Effect.zipRight(step("a"), step("b")))
      yield* write("c")
      expect(yield* entries).toEqual(["a", "b", "c"])
    })
  )

  it(
    "never confirms in silence when a wrapper around the claim has kept the work out of its transaction",
    scenario(function* ({ entries, markers, name, write }) {
      const work = Effect.gen(function* () {
        const { confirm } = yield* Effect.withSpan(claimed(name, "k"), "claiming")
        yield* write("a")
        const escaped = (yield* entries).length > 0
        expect(Exit.isSuccess(yield* Effect.exit(confirm()))).toBe(!escaped)
        expect(yield* markers).toHaveLength(escaped ? 0 : 1)
      })
      yield* Effect.scoped(work)
    })
  )

  it(
    "refuses such a wrapper before the work can write",
    scenario(function* ({ entries, markers, name, write }) {
      const work = Effect.gen(function* () {
        const wrapped = Effect.withSpan(claim({ name, key: "k", transaction }), "claiming")
        const found = yield* wrapped
        if (found._tag === "Claimed") yield* Effect.zipRight(write("a"), found.confirm())
      })
      expect(yield* defectOf(Effect.scoped(work))).toMatch(/no withSpan or provide around claim alone/)
      expect([yield* entries, yield* markers]).toEqual([[], []])
    })
  )

  it(
    "reports maxRun through lost",
    scenario(function* ({ markers, name }) {
      const work = Effect.flatMap(claimed(name, "k", { maxRun: "20 millis" }), ({ lost }) => lost)
      expect(yield* Effect.flip(Effect.scoped(work))).toMatchObject({ _tag: "ClaimLost", reason: "maxRun" })
      expect(yield* markers).toEqual([])
    })
  )
})
