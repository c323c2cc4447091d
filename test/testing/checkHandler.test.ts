import { Context, Effect, Fiber, Layer, Random, Schema } from "effect"
import { downstreamKey, withIdempotency } from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as MemoryStorage from "effect-idempotency/memory"
import * as QueueTier from "effect-idempotency/queue"
import { CheckFailed, checkHandler, recordEffect, type Schedule } from "effect-idempotency/testing"
import { describe, expect, it } from "vitest"

interface Order {
  readonly id: string
}

const messages: Array<Order> = [{ id: "a" }, { id: "b" }]
const seed = 1
const charge = (order: Order) => recordEffect(`charge ${order.id}`)
const chargeWithKey = (order: Order) =>
  Effect.flatMap(downstreamKey, (key) => recordEffect(`charge ${order.id}`, { key }))
const guard = <E, R>(handler: (order: Order) => Effect.Effect<void, E, R>) =>
  QueueTier.withIdempotency(handler, { subscriber: "billing" })

const failureOf = (check: Promise<unknown>) =>
  check.then(
    () => expect.unreachable("the check passed"),
    (error: unknown) => {
      if (error instanceof CheckFailed) return error
      throw error
    }
  )

class Ledger extends Context.Tag("Ledger")<Ledger, Array<string>>() {}
const ledger = Layer.sync(Ledger, () => [])

// Two steps for the claim, and one before the effect.
const crashAfterEffect: Schedule = { deliveries: [{ message: 0, fault: { _tag: "Crash", step: 3 } }] }

describe("a correctly guarded handler passes", () => {
  it("behind the bare guard", () =>
    checkHandler({
      messages,
      handler: (order) => charge(order).pipe(withIdempotency({ name: "charge", key: order.id })),
      seed
    }))

  it("behind the queue tier, when it takes longer than its grace", () =>
    checkHandler({
      messages,
      handler: guard((order) => Effect.zipRight(charge(order), Effect.sleep("20 seconds"))),
      seed
    }))

  it("behind the event tier", () =>
    checkHandler({
      messages,
      handler: EventTier.dispatch({ charge, email: (order: Order) => recordEffect(`email ${order.id}`) }),
      seed
    }))

  it("behind the command tier", () =>
    checkHandler({
      messages: messages.map(({ id }) => ({ id, idempotencyKey: id })),
      handler: CommandTier.withIdempotency(
        (command: Order & { idempotencyKey: string }) => Effect.as(charge(command), command.id),
        { name: "pay", principal: null, success: Schema.String }
      ),
      seed
    }))

  it("exactly once, with downstreamKey", () =>
    checkHandler({ messages, handler: guard(chargeWithKey), exactlyOnce: true, seed }))

  it("with an invariant on state that is fresh in each run, written through promises", async () => {
    let asked = 0
    await checkHandler({
      messages,
      layer: ledger,
      handler: guard((order) => Effect.flatMap(Ledger, (rows) => Effect.promise(async () => void rows.push(order.id)))),
      invariant: () => Effect.map(Ledger, (rows) => ++asked > 0 && rows.toSorted().join() === "a,b"),
      seed
    })
    expect(asked).toBeGreaterThan(50)
  })
})

describe("the summary", () => {
  it("counts the schedules that skipped the invariant, which exactlyOnce does not skip", async () => {
    let asked = 0
    const options = {
      messages,
      layer: ledger,
      handler: guard((order) => Effect.map(Ledger, (rows) => void rows.push(order.id))),
      invariant: () => Effect.map(Ledger, (rows) => ++asked > 0 && rows.length === 2),
      seed
    }
    const summary = await checkHandler(options)
    expect(summary.invariantSkipped).toBeGreaterThan(0)
    expect(summary).toMatchObject({ seed, schedules: asked + summary.invariantSkipped, repeatsAllowed: 0 })
    expect((await failureOf(checkHandler({ ...options, exactlyOnce: true }))).problem).toContain("invariant")
  })

  it("counts an allowed repeat, but not one that the provider dropped", async () => {
    const check = (effect: typeof charge) =>
      checkHandler({ messages, handler: guard(effect), schedule: crashAfterEffect, seed })
    expect(await check(charge)).toEqual({ seed, schedules: 2, repeatsAllowed: 1, invariantSkipped: 0 })
    expect(await check(chargeWithKey)).toMatchObject({ repeatsAllowed: 0 })
  })
})

describe("it catches", () => {
  it("an unguarded handler, by one repeated delivery", async () => {
    const failure = await failureOf(checkHandler({ messages, handler: charge, seed }))
    expect(failure.problem).toMatch(/^"charge [ab]" took effect 2 times\nCheck that it is inside a guard/)
    expect(failure.schedule.deliveries.length).toBe(3)
    expect(failure.message).toContain(failure.timeline)
    expect(failure.message).toContain("seed: 1")
  })

  it("an unguarded handler by its invariant alone", async () => {
    const failure = await failureOf(
      checkHandler({
        messages,
        layer: ledger,
        handler: (order) => Effect.map(Ledger, (rows) => rows.push(order.id)),
        invariant: () => Effect.map(Ledger, (rows) => void expect(rows).toHaveLength(2)),
        seed
      })
    )
    expect(failure.problem).toMatch(/^The invariant failed with AssertionError/)
  })

  it("an effect outside the guard", async () => {
    const handler = (order: Order) => Effect.zipRight(guard(() => Effect.void)(order), charge(order))
    expect((await failureOf(checkHandler({ messages, handler, seed }))).problem).toContain("took effect 2 times")
  })

  it("a key that is made anew for each delivery", async () => {
    const handler = (order: Order) =>
      withIdempotency(charge(order), { name: "charge", key: Effect.map(Random.nextInt, String) })
    expect((await failureOf(checkHandler({ messages, handler, seed }))).problem).toContain("took effect 2 times")
  })

  it("a retention that is shorter than redelivery takes", async () => {
    const storage = MemoryStorage.layer({ retention: "1 second" })
    const failure = await failureOf(checkHandler({ messages, handler: guard(charge), storage, seed }))
    expect(failure.problem).toContain("retention outlasts redelivery")
  })

  it("a message that is lost by acking its duplicate in flight", async () => {
    const handler = QueueTier.withIdempotency(charge, { subscriber: "billing", unsafeDropInFlight: true })
    const { problem, schedule } = await failureOf(checkHandler({ messages, handler, seed }))
    expect(problem).toContain("never took effect")
    expect(schedule.deliveries.filter(({ fault }) => fault !== undefined)).toHaveLength(1)
  })

  it("a step that repeats because a later one failed", async () => {
    const failOnce = Effect.flatMap(Ledger, (calls) => (calls.push("") === 1 ? Effect.fail("down") : Effect.void))
    const handler = guard((order) => Effect.zipRight(charge(order), failOnce))
    const failure = await failureOf(checkHandler({ messages, handler, layer: ledger, seed }))
    expect(failure.problem).toContain("Give it a guard of its own")
  })

  it("a handler that always fails", async () => {
    const failure = await failureOf(checkHandler({ messages, handler: () => Effect.fail(new Error("no")), seed }))
    expect(failure.problem).toContain('message 0 ("a") was never acked: its last delivery fails with Error: no')
  })

  it("a handler that hangs, or waits in real time", async () => {
    const inRealTime = Effect.promise(() => new Promise((resolve) => setTimeout(resolve, 1)))
    for (const handler of [() => Effect.never, () => inRealTime, guard(() => inRealTime)]) {
      expect((await failureOf(checkHandler({ messages, handler }))).problem).toContain("Time is virtual here")
    }
  })
})

describe("the repeat after a crash", () => {
  const options = { messages, schedule: crashAfterEffect }

  it("is allowed by default, and the invariant is not asked", async () => {
    const asked: Array<ReadonlyArray<string>> = []
    await checkHandler({ ...options, handler: guard(charge), invariant: (effects) => void asked.push(effects) })
    expect(asked).toEqual([["charge a", "charge b"]])
  })

  it("is refused under exactlyOnce, with a timeline that shows why", async () => {
    const failure = await failureOf(checkHandler({ ...options, handler: guard(charge), exactlyOnce: true }))
    expect(failure.problem).toContain("Pass downstreamKey on")
    expect(failure.timeline).toMatch(
      /\* charge a\n.*worker 1 {2}CRASHES\n.*300\.000s {2}worker 1 {2}its claim on queue:billing:a lapses\n.*\* charge a\n/s
    )
  })

  it("is never allowed to an effect whose own idempotency key changed", async () => {
    const handler = guard((order) => Effect.suspend(() => recordEffect(order.id, { key: crypto.randomUUID() })))
    expect((await failureOf(checkHandler({ ...options, handler }))).problem).toContain("idempotency key changed")
  })
})

// No single fault shows this bug: it takes the second message to overtake the first.
const orderBound = {
  messages,
  layer: ledger,
  handler: guard((order) => Effect.map(Ledger, (rows) => void rows.push(order.id))),
  invariant: () => Effect.map(Ledger, (rows) => rows.join() === "a,b")
}

it("shrinks a random schedule to the one delivery that matters", async () => {
  const { schedule } = await failureOf(checkHandler({ ...orderBound, seed }))
  expect(JSON.parse(JSON.stringify(schedule))).toEqual({ deliveries: [{ message: 1, worker: 0 }] })
})

it("finds a crash between any two steps, whatever the seed", async () => {
  const steps = (order: Order) => Effect.forEach([1, 2, 3, 4, 5], (step) => chargeWithKey({ id: order.id + step }))
  const handler = guard((order) => Effect.zipRight(steps(order), charge(order)))
  const { problem } = await failureOf(checkHandler({ messages, handler, exactlyOnce: true }))
  expect(problem).toContain('"charge a" took effect 2 times')
})

it("repeats a failure from its seed, or from its schedule as JSON", async () => {
  const options = orderBound
  const first = await failureOf(checkHandler(options))
  expect((await failureOf(checkHandler({ ...options, seed: first.seed }))).message).toBe(first.message)
  const schedule = JSON.parse(JSON.stringify(first.schedule))
  expect((await failureOf(checkHandler({ ...options, schedule }))).timeline).toBe(first.timeline)
})

it("plays a schedule whose gaps between storage faults became null in JSON", async () => {
  const timelineOf = async (schedule: Schedule) =>
    (await failureOf(checkHandler({ ...orderBound, schedule, seed }))).timeline
  const schedule: Schedule = { deliveries: [{ message: 1, storageFaults: [undefined, { _tag: "LostReply" }] }] }
  expect(await timelineOf(JSON.parse(JSON.stringify(schedule)))).toBe(await timelineOf(schedule))
})

it("leaves no fiber behind, even of crashed workers", async () => {
  const before = Fiber.unsafeRoots(undefined).length
  await checkHandler({ messages, handler: guard(charge), seed, runs: 50 })
  expect(Fiber.unsafeRoots(undefined).length).toBeLessThanOrEqual(before)
})

it("refuses a check that could not fail, and bad options", async () => {
  const handler = guard(charge)
  await expect(checkHandler({ messages, handler: () => Effect.void })).rejects.toThrow("nothing to check")
  await expect(checkHandler({ messages: [], handler })).rejects.toThrow("The number of messages")
  await expect(checkHandler({ messages, handler, runs: 0 })).rejects.toThrow("runs must be")
  await expect(checkHandler({ messages, handler, seed: NaN })).rejects.toThrow("seed must be")
  await expect(checkHandler({ messages, handler, schedule: { deliveries: [{ message: 2 }] } })).rejects.toThrow(
    "message 2"
  )
  await expect(checkHandler({ messages, handler, layer: Layer.fail(new Error("no fake")) })).rejects.toThrow("no fake")
  await expect(Effect.runPromise(charge({ id: "a" }))).rejects.toThrow("only inside a handler")
})
