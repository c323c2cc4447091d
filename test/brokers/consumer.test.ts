import { it } from "@effect/vitest"
import { Clock, Duration, Effect, Exit, Fiber, Layer, Logger, Schema, Scope, Stream, TestClock } from "effect"
import { InFlight, Storage, StorageError, withIdempotency } from "effect-idempotency"
import * as Consumer from "effect-idempotency/consumer"
import * as MemoryStorage from "effect-idempotency/memory"
import { describe, expect } from "vitest"
import { memoryQueue, type QueueOptions, type Stored } from "./memoryQueue.js"

interface Setting extends QueueOptions {
  /** How many messages wait in the queue at the start. Their payloads count from 1. */
  readonly messages?: number
  readonly options?: object
  readonly transport?: (real: Consumer.Transport<Stored>) => Partial<Consumer.Transport<Stored>>
  readonly claim?: (real: Storage.Service["claim"]) => Storage.Service["claim"]
}

type Handler = (payload: number, run: number) => Effect.Effect<void, unknown, Storage.Storage>

// In steps, so that every fiber has reached its next sleep before the time moves on.
const advance = (millis: number, step = 250) =>
  Effect.forEach(Array.from({ length: Math.ceil(millis / step) }), (_, n) =>
    Effect.zipRight(settle, TestClock.adjust(Math.min(step, millis - n * step)))
  ).pipe(Effect.zipRight(settle))
const settle = Effect.promise(() => new Promise(setImmediate))

/** Starts a consumer at time 0, and notes when each thing happens. */
const start = Effect.fnUntraced(function* (handler: Handler, setting: Setting = {}) {
  const queue = memoryQueue(setting)
  for (let n = 1; n <= (setting.messages ?? 1); n++) yield* queue.send(String(n))
  const runs: Array<[payload: number, at: number]> = []
  const logs: Array<[text: string, at: number]> = []
  const logger = Logger.make(({ date, message }) => logs.push([String(message), date.getTime()]))
  const storage = yield* Storage.make(yield* MemoryStorage.backend())
  const noted = ({ payload }: { payload: number }) =>
    Effect.flatMap(Clock.currentTimeMillis, (now) => handler(payload, runs.push([payload, now])))
  const transport = { ...queue.transport, ...setting.transport?.(queue.transport) }
  const layer = Consumer.layer(transport, noted, { subscriber: "s", payload: Schema.Number, ...setting.options })
  const scope = yield* Scope.make()
  yield* Effect.addFinalizer(() => Effect.zipRight(Effect.fork(Scope.close(scope, Exit.void)), advance(60_000, 5000)))
  yield* Layer.buildWithScope(layer, scope).pipe(
    Effect.provideService(Storage.Storage, { ...storage, claim: setting.claim?.(storage.claim) ?? storage.claim }),
    Effect.provide(Logger.replace(Logger.defaultLogger, logger))
  )
  yield* settle
  return {
    ...queue,
    runs,
    times: () => runs.map(([, at]) => at),
    logged: (text: string) => logs.filter(([line]) => line.includes(text)).map(([, at]) => at),
    /** Starts to close. The fiber gives the time at which that ended. */
    close: Effect.fork(Effect.zipRight(Scope.close(scope, Exit.void), Clock.currentTimeMillis))
  }
})

const succeed = () => Effect.void
const fail = () => Effect.fail("no")
/** Notes the time of each call, and answers the first ones with `answers`. */
const flaky = (times: Array<number>, answers: Array<Consumer.QueueCall>, real: () => Consumer.QueueCall) =>
  Effect.flatMap(Clock.currentTimeMillis, (now) => (times.push(now), answers.shift() ?? real()))

describe("a failing message", () => {
  it.scoped("waits twice as long each time, up to a minute, and is dead-lettered after 15 attempts", () =>
    Effect.gen(function* () {
      const { dead, messages, times } = yield* start(fail)
      yield* advance(600_000, 1000)
      const seconds = [0, 1, 3, 7, 15, 31, 63, 123, 183, 243, 303, 363, 423, 483, 543]
      expect(times()).toEqual(seconds.map((second) => second * 1000))
      expect([dead, messages.size]).toEqual([[{ body: "1", reason: "Attempt 15 of 15 failed: Error: no" }], 0])
    })
  )

  it.scoped("follows attempts, minBackoff and maxBackoff, and lets later messages pass", () =>
    Effect.gen(function* () {
      const options = { attempts: 4, minBackoff: "500 millis", maxBackoff: "1500 millis", concurrency: 1 }
      const { dead, runs } = yield* start((n) => (n === 1 ? fail() : succeed()), { messages: 2, options })
      yield* advance(10_000)
      expect(runs).toEqual([
        [1, 0],
        [2, 0],
        [1, 500],
        [1, 1500],
        [1, 3000]
      ])
      expect(dead).toHaveLength(1)
    })
  )

  it.scoped("is kept alive while it waits, and so is delivered once", () =>
    Effect.gen(function* () {
      const { messages, times } = yield* start(fail, { options: { minBackoff: "2 minutes" } })
      yield* advance(121_000, 1000)
      expect([times(), [...messages][0]!.deliveries]).toEqual([[0, 120_000], 1])
    })
  )

  it.scoped("is put back after 30 seconds, with its failures and the rest of its wait", () =>
    Effect.gen(function* () {
      const calls: Array<object> = []
      const change: Setting["change"] = (_, real) => ({
        putBack: (progress, reason) =>
          Effect.flatMap(Clock.currentTimeMillis, (at) => (calls.push({ ...progress, at }), real(progress, reason)))
      })
      const { dead, times } = yield* start(fail, { change, options: { minBackoff: "20 seconds", attempts: 3 } })
      yield* advance(70_000, 1000)
      expect(calls).toEqual([{ failures: 2, wait: 30_000, at: 30_000 }])
      expect([times(), dead.length]).toEqual([[0, 20_000, 60_000], 1])
    })
  )

  it.scoped("stays held if it cannot be put back", () =>
    Effect.gen(function* () {
      const calls: Array<number> = []
      const change = () => ({ putBack: () => flaky(calls, [], fail) })
      const { times } = yield* start(fail, { change, options: { minBackoff: "70 seconds" } })
      yield* advance(70_000, 1000)
      expect([calls, times()]).toEqual([
        [30_000, 60_000],
        [0, 70_000]
      ])
    })
  )

  it.scoped("counts toward maxWaiting, which stops the receiving", () =>
    Effect.gen(function* () {
      const options = { concurrency: 1, minBackoff: "1 hour" }
      const { runs } = yield* start(fail, { messages: 20, options, transport: () => ({ maxWaiting: 4 }) })
      yield* advance(1000)
      expect(runs.length).toBeGreaterThanOrEqual(4)
      expect(runs.length).toBeLessThanOrEqual(5)
    })
  )
})

describe("a message that is held up", () => {
  it.scoped("asks about a key in flight after retryAfter, within 250 ms and 30 s, and uses no attempt", () =>
    Effect.gen(function* () {
      const script = [1, 2000, 300_000].map((millis) => new InFlight({ key: "k", retryAfter: Duration.millis(millis) }))
      const { dead, messages, times } = yield* start(() => script.shift() ?? succeed(), { options: { attempts: 1 } })
      yield* advance(40_000)
      expect([times(), dead, messages.size]).toEqual([[0, 250, 2250, 32_250], [], 0])
    })
  )

  it.scoped("pauses ever longer in a storage outage, uses no attempt, and warns once in ten seconds", () =>
    Effect.gen(function* () {
      const claims: Array<number> = []
      const claim: Setting["claim"] = (real) => (request) =>
        Effect.flatMap(Clock.currentTimeMillis, (now) =>
          claims.push(now) && now < 30_000
            ? new StorageError({ key: "k", operation: "claim", detail: "down" })
            : real(request)
        )
      const { dead, logged, times } = yield* start(succeed, { claim, options: { attempts: 1 } })
      yield* advance(40_000)
      // It keeps its place for half of the outage so far, within 500 ms and 5 s, and then waits as long without one.
      expect(claims).toEqual([0, 1000, 2000, 4000, 8000, 16_000, 26_000, 36_000])
      expect([times(), dead, logged("Storage is unavailable")]).toEqual([[36_000], [], [0, 16_000, 26_000]])
    })
  )

  it.scoped("runs alone if workers have died with it, and leaves the last such message time for its ack", () =>
    Effect.gen(function* () {
      const change: Setting["change"] = ({ id }) => ({ redelivery: { identity: id, lost: 3 } })
      const { times } = yield* start(() => Effect.sleep(1000), { messages: 2, change })
      yield* advance(5000)
      expect(times()).toEqual([0, 1500])
    })
  )

  it.scoped("starts in the order of delivery, `concurrency` at a time", () =>
    Effect.gen(function* () {
      const { runs } = yield* start(() => Effect.sleep(1000), { messages: 9, options: { concurrency: 2 } })
      yield* advance(5000)
      expect(runs).toEqual(Array.from({ length: 9 }, (_, n) => [n + 1, Math.floor(n / 2) * 1000]))
    })
  )
})

describe("a queue in trouble", () => {
  it.scoped("is asked again for a dead letter every 5 seconds, after a failure or a hang, with no new run", () =>
    Effect.gen(function* () {
      const calls: Array<number> = []
      const answers = [fail(), Effect.die("bug"), Effect.never]
      const change: Setting["change"] = (real) => ({
        deadLetter: (why) => flaky(calls, answers, () => real.deadLetter(why))
      })
      const { dead, logged, times } = yield* start(fail, { change, options: { attempts: 1 } })
      yield* advance(30_000)
      expect([calls, times(), dead.length]).toEqual([[0, 5000, 10_000, 25_000], [0], 1])
      expect(logged("A dead letter could not be stored")).toEqual([0, 20_000])
    })
  )

  it.scoped.each([
    ["fails", fail(), 0, 30_000],
    ["hangs", Effect.never, 7000, 30_000]
  ] as const)("delivers again a message whose ack %s, which is then skipped", ([, answer, warnedAt, backAt]) =>
    Effect.gen(function* () {
      const [calls, answers]: [Array<number>, Array<Consumer.QueueCall>] = [[], [answer]]
      const change: Setting["change"] = (real) => ({ ack: (done) => flaky(calls, answers, () => real.ack(done)) })
      const worker = yield* start(succeed, { change, transport: () => ({ timeout: "7 seconds" }) })
      yield* advance(60_000, 1000)
      expect([calls, worker.times(), worker.messages.size]).toEqual([[0, backAt], [0], 0])
      expect(worker.logged("could not be acked")).toEqual([warnedAt])
    })
  )

  const receiving = (calls: Array<number>, answers: Array<Consumer.QueueCall>): Setting => ({
    transport: (real) => ({
      open: (intake) =>
        Effect.map(real.open(intake), ({ receive }) => ({
          receive: (max) => flaky(calls, answers, () => receive(max))
        }))
    })
  })

  it.scoped("is asked for messages again after pauses that double up to 5 seconds", () =>
    Effect.gen(function* () {
      const calls: Array<number> = []
      const { logged, times } = yield* start(succeed, receiving(calls, Array.from({ length: 7 }, fail)))
      yield* advance(20_000)
      expect(calls.slice(0, 8)).toEqual([0, 250, 750, 1750, 3750, 7750, 12_750, 17_750])
      expect([times(), logged("Messages could not be received: no")]).toEqual([[17_750], [0, 12_750]])
    })
  )

  it.scoped("is asked ten times a second if it answers at once with nothing", () =>
    Effect.gen(function* () {
      const { times } = yield* start(succeed, receiving([], Array.from({ length: 5 }, succeed)))
      yield* advance(1000, 50)
      expect(times()).toEqual([500])
    })
  )

  const boom = (): never => {
    throw new Error("boom")
  }

  it.scoped("loses nothing if receive, ack and deadLetter each throw once", () =>
    Effect.gen(function* () {
      const thrown = new Set<string>()
      const once = <A>(name: string, real: () => A): A => (thrown.has(name) ? real() : (thrown.add(name), boom()))
      const { dead, logged, messages, runs } = yield* start((n) => (n === 1 ? fail() : succeed()), {
        messages: 2,
        options: { attempts: 1 },
        change: (real) => ({
          ack: (done) => once("ack", () => real.ack(done)),
          deadLetter: (why) => once("deadLetter", () => real.deadLetter(why))
        }),
        transport: (real) => ({
          open: (intake) =>
            Effect.map(real.open(intake), ({ receive }) => ({ receive: (max) => once("receive", () => receive(max)) }))
        })
      })
      yield* advance(40_000)
      expect([runs.length, dead.length, messages.size, logged("boom").length]).toEqual([2, 1, 0, 3])
    })
  )

  it.scoped("fails the Layer with BrokerError if it cannot be opened", () =>
    Effect.gen(function* () {
      const open = () => Effect.tryPromise(() => Promise.reject(new Error("no such queue")))
      const layer = Consumer.layer({ name: "q", open }, succeed, { subscriber: "s", payload: Schema.Number })
      const error = yield* Effect.flip(Layer.build(Layer.provide(layer, MemoryStorage.layer())))
      expect(error).toMatchObject({ _tag: "BrokerError", message: "Cannot consume from q: no such queue" })
    })
  )
})

describe("closing", () => {
  it.scoped("ends as soon as the running handlers have, acks them, and hands the rest back", () =>
    Effect.gen(function* () {
      const { close, messages, runs } = yield* start(() => Effect.sleep(4000), {
        messages: 2,
        options: { concurrency: 1 }
      })
      const closing = yield* close
      yield* advance(5000)
      expect([yield* Fiber.join(closing), runs]).toEqual([4000, [[1, 0]]])
      expect([...messages]).toMatchObject([{ body: "2", visibleAt: 4000 }])
    })
  )

  it.scoped("interrupts every handler when grace is over, even inside another guard", () =>
    Effect.gen(function* () {
      const stops: Array<number> = []
      const hang = Effect.onInterrupt(Effect.never, () => flaky(stops, [], succeed).pipe(Effect.ignore))
      const handler: Handler = (n) => (n === 1 ? hang : withIdempotency(hang, { name: "inner", key: `k${n}` }))
      const { close, dead, messages } = yield* start(handler, { messages: 3, options: { attempts: 1 } })
      yield* advance(1000)
      const closing = yield* close
      yield* advance(15_000)
      expect([yield* Fiber.join(closing), stops, dead]).toEqual([11_000, [11_000, 11_000, 11_000], []])
      expect([...messages].map(({ visibleAt }) => visibleAt)).toEqual([11_000, 11_000, 11_000])
    })
  )

  it.scoped("hands a waiting message back at once, and waits no longer than `timeout` for that", () =>
    Effect.gen(function* () {
      const calls: Array<number> = []
      const change = () => ({ handBack: () => flaky(calls, [], () => Effect.never) })
      const { close } = yield* start(fail, { change, options: { minBackoff: "1 hour" } })
      yield* advance(1000)
      const closing = yield* close
      yield* advance(15_000)
      expect([calls, yield* Fiber.join(closing)]).toEqual([[1000], 11_000])
    })
  )

  it.scoped("lets an ack that is under way outlast grace", () =>
    Effect.gen(function* () {
      const change: Setting["change"] = (real) => ({ ack: (done) => Effect.delay(real.ack(done), 2000) })
      const { close, messages } = yield* start((n) => Effect.sleep(n * 9000), { messages: 2, change })
      const closing = yield* close
      yield* advance(15_000)
      expect([[...messages].map(({ body }) => body), yield* Fiber.join(closing)]).toEqual([["2"], 11_000])
    })
  )

  it.scoped("ends the handlers after grace, even if the fiber that closes is interrupted meanwhile", () =>
    Effect.gen(function* () {
      const { close, messages } = yield* start(() => Effect.sleep(20_000))
      const closing = yield* close
      yield* advance(1000)
      yield* Fiber.interruptFork(closing)
      yield* advance(10_000)
      expect([...messages]).toMatchObject([{ visibleAt: 10_000 }])
    })
  )

  it.scoped("gives up on a hung ack after 10 seconds, however long `timeout` is", () =>
    Effect.gen(function* () {
      const change = () => ({ ack: () => Effect.never })
      const { close } = yield* start(succeed, { change, transport: () => ({ timeout: "50 seconds" }) })
      const closing = yield* close
      yield* advance(60_000, 1000)
      expect(yield* Fiber.join(closing)).toBe(10_000)
    })
  )
})

it.scoped("shows a decorator of Storage every claim, and a redelivery's mark too", () =>
  Effect.gen(function* () {
    const keys: Array<string | undefined> = []
    const claim: Setting["claim"] = (real) => (request) => (keys.push(request.key), real(request))
    const change: Setting["change"] = ({ id }) => (id === "m-2" ? { redelivery: { identity: id } } : {})
    const { runs } = yield* start(succeed, { messages: 2, claim, change, options: { concurrency: 1 } })
    expect(runs).toHaveLength(2)
    const mark = expect.stringMatching(/^idempotency:lost:s:\w+:0$/)
    expect(keys).toEqual(["idempotency:queue:s:memory:m-1", mark, "idempotency:queue:s:memory:m-2"])
  })
)

it.scoped("keeps a crash mark that another consumer of the process is using for an equal message", () =>
  Effect.gen(function* () {
    const context = yield* Layer.build(MemoryStorage.layer())
    for (const millis of [2000, 1000]) {
      const queue = memoryQueue({ change: () => ({ redelivery: { identity: "equal" } }) })
      yield* queue.send("1", `m-${millis}`)
      const options = { subscriber: "s", payload: Schema.Number }
      yield* Effect.provide(Layer.build(Consumer.layer(queue.transport, () => Effect.sleep(millis), options)), context)
      yield* settle
    }
    const marks = Stream.runCount(Storage.list({ prefix: "idempotency:lost:" })).pipe(Effect.provide(context))
    const counts = yield* Effect.forEach([500, 1000, 1000], (millis) => Effect.zipRight(advance(millis), marks))
    expect(counts).toEqual([2, 1, 0])
  })
)

it.each([
  ["name", ""],
  ["open", undefined],
  ["timeout", 10],
  ["maxHold", "soon"],
  ["maxWaiting", 0]
])("refuses a transport with %s: %j at once", (member, value) => {
  const transport = { ...memoryQueue().transport, [member]: value }
  expect(() => Consumer.layer(transport, succeed, { subscriber: "s", payload: Schema.Number })).toThrow(member)
})
