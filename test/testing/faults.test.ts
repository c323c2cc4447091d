import { expect, it } from "@effect/vitest"
import { Clock, Effect, Fiber, Layer, Option, TestClock } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { faultyStorage, type StorageFault } from "effect-idempotency/testing"

const claim = (key: string): Storage.Claim => ({
  _tag: "Claim",
  key,
  owner: "a",
  holder: "test",
  fingerprint: undefined,
  ttl: 3_600_000
})

/** Sends a claim into the fault at 0 s, and another behind it at 1 s. Tells when each was written and answered. */
const observe = (fault: StorageFault) =>
  Effect.gen(function* () {
    const store = yield* MemoryStorage.backend()
    const clock = yield* Effect.clock
    const seen: Array<string> = []
    const note = (text: string) => seen.push(`${clock.unsafeCurrentTimeMillis() / 1000} ${text}`)
    const execute: Storage.Backend["execute"] = (operations) => {
      note(`write ${operations[0]!.key}`)
      return store.execute(operations)
    }
    const send = (key: string) =>
      Effect.flatMap(Storage.Storage, ({ backend }) => {
        const sent = backend.execute([claim(key)])
        return Effect.isEffect(sent) ? sent : Effect.succeed(sent)
      }).pipe(
        Effect.match({ onFailure: () => "Failed", onSuccess: (replies) => replies[0]!._tag }),
        Effect.map((reply) => note(`${reply} ${key}`)),
        Effect.fork
      )
    yield* Effect.all([send("x"), TestClock.adjust("1 second"), send("y"), TestClock.adjust("1 minute")]).pipe(
      Effect.provide(Layer.provide(faultyStorage([fault]), Storage.layer(Effect.succeed({ ...store, execute }))))
    )
    return seen.toSorted().join(", ")
  })

const duration = "3 seconds"
const next = "1 Accepted y, 1 write y"

it.scoped.each<[StorageFault, string]>([
  [{ _tag: "ErrorBefore" }, `0 Failed x, ${next}`],
  [{ _tag: "ErrorAfter" }, `0 Failed x, 0 write x, ${next}`],
  [{ _tag: "LostReply" }, `0 write x, ${next}`],
  [{ _tag: "Locked" }, `0 Locked x, ${next}`],
  [{ _tag: "Resend", duration }, `0 write x, ${next}, 3 Accepted x, 3 write x`],
  [{ _tag: "Delay", duration }, `${next}, 3 Accepted x, 3 write x`],
  [{ _tag: "SlowReply", duration }, `0 write x, ${next}, 3 Accepted x`],
  [{ _tag: "Partition", duration }, "3 Accepted x, 3 Accepted y, 3 write x, 3 write y"],
  [{ _tag: "Outage", duration }, "0 Failed x, 1 Failed y"]
])("injects %j", ([fault, expected]) => Effect.map(observe(fault), (seen) => expect(seen).toBe(expected)))

it.effect("chooses by a function, and keeps the wrapped Layer's options", () =>
  Effect.gen(function* () {
    const call = Effect.void.pipe(withIdempotency({ name: "n", key: "k" }), Effect.flip)
    const fiber = yield* Effect.fork(Effect.zip(call, Clock.currentTimeMillis))
    yield* TestClock.adjust("1 minute")
    expect(yield* Fiber.join(fiber)).toMatchObject([{ _tag: "StorageError" }, 2000])
    expect(yield* Storage.inspect("idempotency:effect:n:k")).toEqual(Option.none())
  }).pipe(
    Effect.provide(
      faultyStorage(({ _tag }) => (_tag === "Claim" ? { _tag: "LostReply" } : undefined)).pipe(
        Layer.provide(MemoryStorage.layer({ timeout: "2 seconds" }))
      )
    )
  )
)
