import { expect } from "@effect/vitest"
import { Clock, Effect, Fiber, TestClock } from "effect"
import { type Storage, withIdempotency } from "effect-idempotency"
import { counter, gate, job, jobKey, numbered, range, untilClaimed } from "../support/handlers.js"
import { entryOf, failing, onEveryStorage, onTestClock, patient, reaches, start, until } from "../support/scenario.js"

type Store = Parameters<Parameters<typeof onEveryStorage>[1]>[0]

/** A worker in its handler whose renewals no longer arrive, so that its claim has lapsed. */
const frozen = (store: Store, end: Effect.Effect<number, string>) =>
  Effect.gen(function* () {
    const [a, door] = [yield* store.tapped(), yield* gate]
    const options = { ...numbered, claimTtl: "100 millis", retention: "3 days" } as const
    const call = yield* Effect.fork(
      Effect.merge(a.run(untilClaimed(withIdempotency(Effect.zipRight(door.pass, end), options))))
    )
    yield* door.reached
    a.link.intercept = failing("Claim")
    // Renewals that left before the cut must have landed before the lapse means anything.
    yield* until(() => a.link.underWay === 0)
    yield* a.run(reaches(jobKey, undefined))
    return { ...a, door, call }
  })

for (const [how, end, expected] of [
  ["succeeding", Effect.succeed(1), { _tag: "ClaimLost", reason: "taken", key: jobKey, handlerRan: true }],
  ["failing", Effect.fail("busy"), "busy"]
] as const) {
  for (const state of ["inFlight", "processed"] as const) {
    onEveryStorage(`a frozen worker resumes, ${how}: its successor's ${state} record stays`, function* (store) {
      const [a, b, door] = [yield* frozen(store, end), yield* store.worker({ holder: "b" }), yield* gate]
      const second = yield* Effect.fork(b.run(withIdempotency(Effect.as(door.pass, 2), numbered)))
      yield* state === "processed" ? Effect.zipRight(door.open, Fiber.join(second)) : door.reached
      yield* a.door.open
      expect({ result: yield* Fiber.join(a.call) }).toMatchObject({ result: expected })
      expect(yield* b.run(entryOf(jobKey))).toMatchObject({ state })
      yield* Effect.zipRight(door.open, Fiber.join(second))
      expect(yield* a.run(entryOf(jobKey))).toMatchObject({ outcome: { value: 2 } })
    })
  }
}

onEveryStorage("a handler still running is interrupted once its key is found taken", function* (store) {
  const [a, b] = [yield* frozen(store, Effect.succeed(1)), yield* store.worker()]
  expect(yield* b.run(withIdempotency(Effect.succeed(2), numbered))).toBe(2)
  a.link.intercept = undefined
  expect(yield* Fiber.join(a.call)).toMatchObject({ _tag: "ClaimLost", reason: "taken" })
  expect(a.door.interrupted).toBe(true)
  expect(yield* a.run(withIdempotency(Effect.succeed(3), numbered))).toBe(2)
})

onEveryStorage("a lapsed claim that nobody took is confirmed, and meanwhile not run again here", function* (store) {
  const a = yield* frozen(store, Effect.succeed(1))
  const duplicate = withIdempotency(Effect.succeed(2), { ...numbered, wait: "0 millis" })
  expect(yield* Effect.flip(a.run(duplicate))).toMatchObject({ _tag: "InFlight" })
  yield* a.door.open
  expect(yield* Fiber.join(a.call)).toBe(1)
  expect(yield* (yield* store.worker()).run(duplicate)).toBe(1)
})

onEveryStorage("at its deadline a confirm races two claims: if accepted, it is never overwritten", function* (store) {
  const workers = [yield* store.tapped(), yield* store.tapped(), yield* store.tapped()]
  const send = (worker: number, operation: Storage.Operation) =>
    Effect.map(workers[worker]!.direct(operation), (reply) => reply._tag === "Accepted")
  for (const round of range(30)) {
    const common = { key: `idempotency:race:${round}`, fingerprint: undefined }
    const claim = (owner: string, ttl: number) => ({ _tag: "Claim", ...common, owner, holder: owner, ttl }) as const
    const confirm = { _tag: "Confirm", ...common, owner: "a", outcome: "1", retention: Infinity } as const
    yield* Effect.zipRight(send(0, claim("a", 3)), Effect.sleep(round % 5))
    const racers = [send(0, confirm), send(1, claim("b", 1e6)), send(2, claim("c", 1e6))]
    const order = round % 2 === 0 ? racers : racers.toReversed()
    const accepted = yield* Effect.all(order, { concurrency: "unbounded" })
    expect(accepted.filter(Boolean).length).toBeLessThanOrEqual(1)
    const isConfirmed = accepted[order.indexOf(racers[0]!)]
    expect((yield* workers[0]!.run(entryOf(common.key)))?.state === "processed").toBe(isConfirmed)
  }
})

onEveryStorage("a handler runs for five claim lifetimes while a rival keeps trying", function* ({ worker }) {
  const [a, b] = [yield* worker(), yield* worker({ wait: "0 millis" })]
  const runsWith = (ttl: number) =>
    Effect.gen(function* () {
      const [handler, options] = [counter(), { ...job, key: `k${ttl}`, claimTtl: `${ttl} millis` } as const]
      const started = yield* Effect.makeLatch()
      const slow = Effect.all([handler.run, started.open, Effect.sleep(5 * ttl)], { discard: true })
      const rival = Effect.eventually(Effect.delay(b.run(withIdempotency(handler.run, options)), 20))
      yield* Effect.all([Effect.ignore(a.run(untilClaimed(withIdempotency(slow, options)))), started.whenOpen(rival)], {
        concurrency: 2
      })
      return handler.runs
    })
  // A machine that stalls for a lifetime does lose its claim, and then gets a longer one.
  for (const ttl of [300, 1500]) if ((yield* runsWith(ttl)) === 1) return
  expect(yield* runsWith(10_000)).toBe(1)
})

onTestClock("renewal keeps the default claim alive, and ends with the handler", function* (store) {
  const [a, b, handler, door] = [
    yield* store.tapped(),
    yield* store.worker({ wait: "0 millis" }),
    counter(),
    yield* gate
  ]
  const first = yield* Effect.fork(a.run(withIdempotency(Effect.zipLeft(handler.next, door.pass), numbered)))
  for (const _ of range(50)) {
    yield* TestClock.adjust("30 seconds")
    expect(yield* Effect.flip(b.run(withIdempotency(handler.next, numbered)))).toMatchObject({ _tag: "InFlight" })
  }
  yield* Effect.zipRight(door.open, Fiber.join(first))
  yield* TestClock.adjust("1 hour")
  expect([a.link.sent.at(-1)?._tag, handler.runs]).toEqual(["Confirm", 1])
  expect(yield* TestClock.sleeps()).toHaveLength(0)
})

onTestClock("a silent worker blocks its key for claimTtl, 300 seconds, whatever the retention", function* (store) {
  const [a, b, door] = [yield* store.tapped(), yield* store.worker({ wait: "0 millis" }), yield* gate]
  yield* Effect.fork(Effect.ignore(a.run(withIdempotency(door.pass, { ...job, retention: "3 days" }))))
  yield* door.reached
  a.link.intercept = failing("Claim")
  const retry = b.run(withIdempotency(Effect.succeed(2), numbered))
  yield* TestClock.adjust(299_999)
  expect(yield* Effect.flip(retry)).toMatchObject({ _tag: "InFlight" })
  yield* TestClock.adjust(1)
  expect(yield* retry).toBe(2)
})

onTestClock("a claim survives an outage of most of its lifetime", function* ({ tapped }) {
  const [a, door] = [yield* tapped(), yield* gate]
  yield* Effect.fork(a.run(withIdempotency(door.pass, job)))
  yield* door.reached
  a.link.intercept = failing("Claim")
  yield* TestClock.adjust("270 seconds")
  a.link.intercept = undefined
  yield* TestClock.adjust("60 seconds")
  expect(yield* a.run(entryOf(jobKey))).toMatchObject({ state: "inFlight", since: new Date(0) })
})

onEveryStorage("an application clock that is an hour off moves no boundary", function* (store) {
  const real = Clock.make()
  const skewed = (offset: number) => {
    const clock: Clock.Clock = Object.assign(Clock.make(), {
      unsafeCurrentTimeMillis: () => real.unsafeCurrentTimeMillis() + offset,
      unsafeCurrentTimeNanos: () => real.unsafeCurrentTimeNanos() + BigInt(offset) * 1_000_000n
    })
    return Effect.withClock(start(store.layer({ ...patient, retention: "30 minutes" })), clock)
  }
  const [slow, fast, handler, door] = [yield* skewed(-3_600_000), yield* skewed(3_600_000), counter(), yield* gate]
  const before = Date.now()
  const first = yield* Effect.fork(slow.run(withIdempotency(Effect.zipLeft(handler.next, door.pass), numbered)))
  yield* door.reached
  const duplicate = fast.run(withIdempotency(handler.next, { ...numbered, wait: "0 millis" }))
  expect(yield* Effect.flip(duplicate)).toMatchObject({ _tag: "InFlight" })
  yield* Effect.zipRight(door.open, Fiber.join(first))
  expect(yield* duplicate).toBe(1)
  const minutesLeft = ((yield* fast.run(entryOf(jobKey)))!.expiresAt!.getTime() - before) / 60_000
  expect(minutesLeft).toBeGreaterThan(29.9)
  expect(minutesLeft).toBeLessThan(33)
})
