import { expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, TestClock } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import * as QueueTier from "effect-idempotency/queue"
import { deliver, type Delivery, recordEffect, type Schedule } from "effect-idempotency/testing"

const messages = [{ id: "a" }, { id: "b" }]
type Message = (typeof messages)[number]
const charge = ({ id }: Message) => recordEffect(id)
const guarded = QueueTier.withIdempotency(charge, { subscriber: "billing", wait: "0 millis" })

const onTestClock = (handler: (message: Message) => ReturnType<typeof guarded>, schedule: Schedule | number) =>
  Effect.gen(function* () {
    const fiber = yield* Effect.fork(deliver({ messages, handler, schedule }))
    yield* TestClock.adjust("1 day")
    return yield* Fiber.join(fiber)
  }).pipe(Effect.provide(MemoryStorage.layer()))

const of = (...deliveries: Array<Delivery>): Schedule => ({ deliveries })

it.effect("duplicates and reorders as the schedule says", () =>
  Effect.gen(function* () {
    const schedule = of({ message: 1 }, { message: 0, after: "1 hour" }, { message: 1, worker: 1, after: "1 hour" })
    expect((yield* onTestClock(charge, schedule)).effects).toEqual(["b", "a", "b"])
    expect((yield* onTestClock(guarded, schedule)).effects).toEqual(["b", "a"])
  })
)

it.effect("delivers concurrently", () =>
  Effect.gen(function* () {
    const { deliveries } = yield* onTestClock(guarded, of({ message: 0 }, { message: 0, worker: 1 }))
    expect(deliveries[0]!.exit).toMatchObject(Exit.fail({ _tag: "InFlight" }))
  })
)

it.effect("delivers again after a lost ack", () =>
  Effect.gen(function* () {
    const report = yield* onTestClock(charge, of({ message: 0, fault: { _tag: "LostAck" } }))
    expect(report).toMatchObject({ effects: ["a", "b", "a"], unacked: [] })
  })
)

it.effect("runs no finalizer of a crashed worker, whose five-minute claim then lapses", () =>
  Effect.gen(function* () {
    const tidy = QueueTier.withIdempotency(
      (message: Message) => Effect.ensuring(charge(message), recordEffect(`tidy ${message.id}`)),
      { subscriber: "billing", wait: "0 millis" }
    )
    const schedule = of({ message: 1 }, { message: 0, after: "1 second", fault: { _tag: "Crash", step: 3 } })
    const report = yield* onTestClock(tidy, schedule)
    expect(report).toMatchObject({ effects: ["b", "tidy b", "a", "a", "tidy a"], unacked: [] })
    expect(report.timeline).toContain("301.000s  worker 1  its claim on queue:billing:a lapses")
  })
)

it.effect("lets a frozen worker carry on after its key was taken", () =>
  Effect.gen(function* () {
    const fault = { _tag: "Freeze", step: 3, duration: "30 minutes" } as const
    const { effects, timeline } = yield* onTestClock(
      guarded,
      of({ message: 1 }, { message: 0, after: "1 second", fault })
    )
    expect(effects).toEqual(["b", "a", "a"])
    expect(timeline).toContain("1801.001s  worker 1  delivery 2 fails with ClaimLost (taken)")
  })
)

it.effect("gives up on a message that keeps failing, and on one that the guard dead-letters", () =>
  Effect.gen(function* () {
    const handler = (message: Message) => (message.id === "a" ? Effect.die("bug") : guarded({ id: "" }))
    const fiber = yield* Effect.fork(deliver({ messages, handler, schedule: of() }))
    yield* TestClock.adjust("30 days")
    const { deliveries, unacked } = yield* Fiber.join(fiber)
    expect(unacked).toEqual(messages)
    expect(deliveries).toHaveLength(15 + 1)
  }).pipe(Effect.provide(MemoryStorage.layer()))
)

it.effect("gives one timeline for one seed, and another for another", () =>
  Effect.gen(function* () {
    const { timeline } = yield* onTestClock(guarded, 7)
    expect((yield* onTestClock(guarded, 7)).timeline).toBe(timeline)
    expect((yield* onTestClock(guarded, 8)).timeline).not.toBe(timeline)
  })
)
