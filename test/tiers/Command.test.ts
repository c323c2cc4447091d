import { expect, it } from "@effect/vitest"
import { Context, Effect, pipe, Schema } from "effect"
import * as CommandTier from "effect-idempotency/command"
import { counter } from "../support/handlers.js"
import { entryOf, onEveryStorage, onTestClock } from "../support/scenario.js"

interface Pay {
  readonly idempotencyKey?: string
  readonly user: string
  readonly amount: number
}

class Caller extends Context.Tag("Caller")<Caller, string>() {}

const command: Pay = { idempotencyKey: "k", user: "ann", amount: 5 }
const payWith = (options: object) => {
  const handler = counter()
  return pipe(
    (_message: Pay) => handler.next,
    CommandTier.withIdempotency({ name: "pay", principal: ({ user }) => user, success: Schema.Number, ...options })
  )
}

onEveryStorage("two callers send one key and body: two runs, and each gets its own result", function* ({ worker }) {
  const [a, pay] = [yield* worker(), payWith({ principal: Caller })]
  const as = (caller: string) => Effect.provideService(pay(command), Caller, caller)
  expect(yield* a.run(Effect.forEach(["ann", "bob", "bob", "ann"], as))).toEqual([1, 2, 2, 1])
  expect(yield* a.run(entryOf(pay.keyOf(command, "bob")))).toMatchObject({ outcome: { value: 2 } })
})

onEveryStorage("the whole command is its fingerprint, in any property order", function* ({ worker }) {
  const [a, pay] = [yield* worker(), payWith({})]
  expect(yield* a.run(Effect.forEach([command, { amount: 5, user: "ann", idempotencyKey: "k" }], pay))).toEqual([1, 1])
  expect(yield* Effect.flip(a.run(pay({ ...command, amount: 6 })))).toMatchObject({ _tag: "KeyReused" })
})

onTestClock("the fingerprint can be narrowed or turned off, and a keyless command always runs", function* ({ worker }) {
  const [a, changed, keyless] = [yield* worker(), { ...command, amount: 6 }, { user: "ann", amount: 5 }]
  for (const options of [
    { name: "off", fingerprint: null },
    { name: "narrow", fingerprint: ({ user }: Pay) => user }
  ]) {
    expect(yield* a.run(Effect.forEach([command, changed, keyless, keyless], payWith(options)))).toEqual([1, 1, 2, 3])
  }
})

onTestClock("a principal that comes out empty, missing or failed runs nothing", function* ({ tapped }) {
  const a = yield* tapped()
  for (const principal of [() => "", () => undefined, () => null, () => 7, Effect.succeed(""), () => Effect.void]) {
    for (const sent of [command, { user: "ann", amount: 5 }]) {
      expect(yield* Effect.flip(a.run(payWith({ principal })(sent)))).toMatchObject({
        _tag: "InvalidKey",
        part: "principal"
      })
    }
  }
  expect(yield* Effect.flip(a.run(payWith({ principal: () => Effect.fail("anonymous") })(command)))).toBe("anonymous")
  expect(a.link.sent).toEqual([])
})

onTestClock("a key can come from around the command", function* ({ worker }) {
  const [a, used] = [yield* worker(), [] as Array<string>]
  const key: CommandTier.AmbientKey<never, never> = {
    read: Effect.succeed("ambient"),
    use: (stored, call) => (used.push(stored), call)
  }
  expect(yield* a.run(Effect.forEach([command, command], payWith({ key })))).toEqual([1, 1])
  expect(used).toEqual(Array(2).fill("idempotency:command:pay:ambient:ann"))
})

it("keyOf gives the documented keys", () => {
  expect(payWith({}).keyOf(command)).toBe("idempotency:command:pay:k:ann")
  expect(payWith({}).keyOf({ idempotencyKey: "k" }, "bob")).toBe("idempotency:command:pay:k:bob")
  expect(payWith({ key: ({ amount }: Pay) => `n${amount}` }).keyOf(command)).toBe("idempotency:command:pay:n5:ann")
  expect(payWith({ principal: null }).keyOf(command)).toBe("idempotency:command:pay:k")
  expect(payWith({ principal: null, name: null }).keyOf(command)).toBe("idempotency:command:k")
  expect(payWith({ name: null }).keyOf(command)).toBe("idempotency:command::k:ann")
  expect(() => payWith({ principal: Caller }).keyOf(command)).toThrow("second argument")
})

it("bad options throw when the handler is made", () => {
  for (const principal of [undefined, "ann"]) expect(() => payWith({ principal })).toThrow("principal must")
  expect(() => payWith({ name: undefined })).toThrow("name is missing")
  expect(() => payWith({ retention: 5 })).toThrow("retention must")
  expect(() => payWith({ key: "k" })).toThrow("key must be")
  expect(() => payWith({ fingerprint: { amount: 5 } })).toThrow("fingerprint must be")
})
