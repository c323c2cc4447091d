import { describe, expect, it } from "@effect/vitest"
import { Context, Deferred, Effect, Exit, Fiber, Layer, Option, Schema, Stream, TestClock } from "effect"
import {
  ClaimLost,
  claim,
  downstreamKey,
  Storage,
  StorageError,
  withIdempotency,
  withOutcome
} from "effect-idempotency"
import * as CommandTier from "effect-idempotency/command"
import * as EventTier from "effect-idempotency/event"
import * as Inbox from "effect-idempotency/inbox"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as QueueTier from "effect-idempotency/queue"
import { counter, Declined, defectOf, gate, job, jobKey, numbered } from "./support/handlers.js"
import { entryOf, live, onEveryStorage, onTestClock, patient, start } from "./support/scenario.js"
import { pgClient, unique } from "./support/storages.js"

const decorated = (decorate: (storage: Storage.Service) => Storage.Service) =>
  Effect.updateService(Storage.Storage, decorate)

const onLeases = (change: (lease: Storage.Lease) => Storage.Lease) =>
  decorated((storage) => ({
    ...storage,
    claim: (request) => Effect.map(storage.claim(request), (found) => (found._tag === "Lease" ? change(found) : found))
  }))

const postgres = () =>
  Layer.provide(PostgresStorage.layer({ table: unique(), ...patient }), pgClient({ maxConnections: 4 }))
const nothing = () => Effect.void

describe("a decorator", () => {
  const spy = (seen: Array<string>) =>
    decorated((storage) => ({
      ...storage,
      claim: (request) =>
        Effect.tap(storage.claim(request), (found) => {
          seen.push(`${request.key ?? request.batch?.map(({ key }) => key)} ${found._tag}`)
        })
    }))

  const doors: Record<string, readonly [keys: string, call: Effect.Effect<unknown, unknown, unknown>]> = {
    withIdempotency: [jobKey, withIdempotency(Effect.void, job)],
    withOutcome: [jobKey, withOutcome(Effect.void, job)],
    claim: [jobKey, Effect.scoped(Effect.tap(claim(job), (got) => got._tag === "Claimed" && got.confirm()))],
    "a transaction": [jobKey, withIdempotency(Effect.void, { ...job, transaction: PostgresStorage.transaction })],
    "the queue tier": ["idempotency:queue:s:m", QueueTier.withIdempotency(nothing, { subscriber: "s" })({ id: "m" })],
    "its batch": ["idempotency:queue:s:m", QueueTier.batch(nothing, { subscriber: "s" })([{ id: "m" }])],
    "the event tier": ["idempotency:event:e:m", EventTier.withIdempotency(nothing, { name: "e" })({ id: "m" })],
    "the command tier": [
      "idempotency:command:c:m",
      CommandTier.withIdempotency(() => Effect.void, { name: "c", principal: null })({
        idempotencyKey: "m"
      })
    ],
    "the inbox": ["idempotency:inbox:i:m", Inbox.withIdempotency(nothing, { name: "i" })({ id: "m" })],
    "an inbox batch of one": ["idempotency:inbox:i:m", Inbox.batch(() => Effect.void, { name: "i" })([{ id: "m" }])]
  }

  for (const [name, [key, call]] of Object.entries(doors)) {
    live(`sees the claims of ${name}`, function* () {
      const [a, seen] = [yield* start(postgres()), [] as Array<string>]
      yield* a.run(spy(seen)(Effect.zipRight(call, call))) as Effect.Effect<unknown, unknown>
      expect(seen).toEqual([`${key} Lease`, `${key} Processed`])
    })
  }

  live("sees every key of an inbox batch in one claim", function* () {
    const [a, seen] = [yield* start(postgres()), [] as Array<string>]
    yield* a.run(spy(seen)(Inbox.batch(() => Effect.void, { name: "i" })([{ id: "m" }, { id: "n" }])))
    expect(seen).toEqual(["idempotency:inbox:i:m,idempotency:inbox:i:n Lease"])
  })

  live("over another store sees the inbox's claims, which stay in Postgres", function* () {
    const [pg, memory, seen] = [yield* start(postgres()), yield* start(MemoryStorage.layer()), [] as Array<string>]
    const handler = counter()
    const onMessage = Inbox.withIdempotency(() => handler.run, { name: "i" })
    const key = onMessage.keyOf({ id: "m" })
    yield* pg.run(memory.run(spy(seen)(Effect.replicateEffect(onMessage({ id: "m" }), 5))))
    expect(seen).toEqual([`${key} Lease`, ...Array(4).fill(`${key} Processed`)])
    expect(handler.runs).toBe(1)
    expect((yield* pg.run(entryOf(key)))?.state).toBe("processed")
    expect(yield* memory.run(Stream.runCount(Storage.list()))).toBe(0)
  })

  onTestClock("sees inspect, list and forget", function* ({ worker }) {
    const seen: Array<unknown> = []
    const watch = decorated((storage) => ({
      ...storage,
      inspect: (key) => (seen.push(key), storage.inspect(key)),
      list: (filter) => (seen.push(filter), storage.list(filter)),
      forget: (key, options) => (seen.push(options), storage.forget(key, options))
    }))
    const asks = [
      Storage.inspect("k"),
      Stream.runDrain(Storage.list({ prefix: "p" })),
      Storage.forget("k", { force: true })
    ]
    yield* (yield* worker()).run(watch(Effect.all(asks)))
    expect(seen).toEqual(["k", { prefix: "p" }, { force: true }])
  })

  onTestClock("can change the key", function* ({ worker }) {
    const [a, handler] = [yield* worker(), counter()]
    const forTenant = (tenant: string) =>
      decorated((storage) => ({
        ...storage,
        claim: (request) => storage.claim({ ...request, key: `${request.key}:${tenant}` })
      }))
    const calls = ["a", "b", "a"].map((tenant) => forTenant(tenant)(withIdempotency(handler.next, numbered)))
    expect(yield* a.run(Effect.all(calls))).toEqual([1, 2, 1])
  })

  onTestClock("that spreads a lease keeps its renewal, its maxRun and its release", function* ({ worker }) {
    const [a, other, door] = [yield* worker(), yield* worker(), yield* gate]
    const call = onLeases((lease) => ({ ...lease }))(withIdempotency(door.pass, job))
    const running = yield* Effect.fork(Effect.flip(a.run(call)))
    yield* TestClock.adjust("59 minutes")
    expect((yield* other.run(entryOf(jobKey)))?.state).toBe("inFlight")
    yield* TestClock.adjust("1 minute")
    expect(yield* Fiber.join(running)).toMatchObject({ _tag: "ClaimLost", reason: "maxRun" })
    expect(yield* other.run(entryOf(jobKey))).toBeUndefined()
  })
})

describe("a lease", () => {
  onEveryStorage("does nothing until its Effects run", function* ({ tapped }) {
    const a = yield* tapped()
    const idle = decorated((storage) => ({
      ...storage,
      claim: (request) => (storage.claim(request), storage.claim(request))
    }))
    const unused = onLeases((lease) => (lease.confirm(() => "0", false), lease.release, lease))
    expect(yield* a.run(idle(unused(withIdempotency(Effect.succeed(7), numbered))))).toBe(7)
    expect(a.link.sent).toMatchObject([{ _tag: "Claim" }, { _tag: "Confirm", outcome: "7" }])
  })

  for (const transaction of [undefined, PostgresStorage.transaction]) {
    live(`is settled once, ${transaction ? "in" : "without"} a transaction`, function* () {
      const [a, handler, leases] = [yield* start(postgres()), counter(), [] as Array<Storage.Lease>]
      const call = withIdempotency(handler.next, { ...numbered, transaction })
      yield* a.run(onLeases((lease) => (leases.push(lease), lease))(call))
      yield* leases[0]!.release
      expect(yield* Effect.flip(leases[0]!.confirm(() => "2", false))).toMatchObject({ _tag: "ClaimLost" })
      expect(yield* a.run(call)).toBe(1)
    })
  }
})

describe("a decorator's slip", () => {
  const inTransaction = { ...numbered, transaction: PostgresStorage.transaction, wait: "0 millis" } as const

  live("that drops the lease's transaction is refused before the handler runs", function* () {
    const [a, handler] = [yield* start(postgres()), counter()]
    const call = withIdempotency(handler.next, inTransaction)
    const rebuilt = onLeases(({ _tag, confirm, lost, release }) => ({ _tag, confirm, release, lost }))
    expect(yield* defectOf(a.run(rebuilt(call)))).toContain("a lease without its transaction")
    expect(yield* a.run(call)).toBe(1)
  })

  live("that fails a confirm leaves no transaction open", function* () {
    const [a, handler] = [yield* start(postgres()), counter()]
    const call = withIdempotency(handler.next, inTransaction)
    const error = new StorageError({ key: jobKey, operation: "commit", detail: "injected" })
    expect(yield* Effect.flip(a.run(onLeases((lease) => ({ ...lease, confirm: () => error }))(call)))).toEqual(error)
    expect(yield* a.run(call)).toBe(2)
  })

  live("that answers a whole batch with one record is asked about each message", function* () {
    const [a, handler] = [yield* start(postgres()), counter()]
    const processed = Effect.succeed({ _tag: "Processed", fingerprint: undefined, outcome: "" } as const)
    const batch = Inbox.batch(() => handler.run, { name: "i" })([{ id: "m" }, { id: "n" }, { id: "o" }])
    const exits = yield* a.run(decorated((storage) => ({ ...storage, claim: () => processed }))(batch))
    expect([exits, handler.runs]).toEqual([Array(3).fill(Exit.void), 0])
  })
})

describe("a stub", () => {
  const stubOf = (answer: Storage.Service["claim"], options: Storage.Options = {}) =>
    Effect.provide(Context.make(Storage.Storage, { claim: answer, options, backend: {} } as Storage.Service))

  const leasing = (calls: Array<string>, lost: Storage.Lease["lost"] = Effect.never, options?: Storage.Options) =>
    stubOf(
      () =>
        Effect.succeed({
          _tag: "Lease",
          confirm: (outcome) => Effect.sync(() => void calls.push(`confirm ${outcome()}`)),
          release: Effect.sync(() => void calls.push("release")),
          lost
        }),
      options
    )

  it.effect("with a lease has the guard confirm results and final errors, and release after the rest", () =>
    Effect.gen(function* () {
      const calls: Array<string> = []
      const handlers = [Effect.succeed(7), Effect.fail(new Declined({ code: "stolen" })), Effect.fail("busy")]
      for (const handler of handlers) {
        yield* Effect.ignore(
          leasing(calls)(withIdempotency(handler as Effect.Effect<number, unknown>, { ...numbered, failure: Declined }))
        )
      }
      expect(calls).toEqual(["confirm 7", 'confirm !{"code":"stolen","_tag":"Declined"}', "release"])
    })
  )

  it.effect("with a record or a failure keeps the handler from running", () =>
    Effect.gen(function* () {
      const handler = counter()
      const meeting = (answer: ReturnType<Storage.Service["claim"]>) =>
        Effect.merge(stubOf(() => answer)(withIdempotency(handler.next, { ...numbered, fingerprint: "input" })))
      const down = new StorageError({ key: jobKey, operation: "claim", detail: "down" })
      const answers = yield* Effect.forEach(
        [
          Effect.succeed({ _tag: "Processed", fingerprint: undefined, outcome: "41" } as const),
          Effect.succeed({ _tag: "Processed", fingerprint: "another", outcome: "41" } as const),
          Effect.succeed({ _tag: "Held", fingerprint: undefined, age: 0, expiresIn: 1 } as const),
          Effect.succeed(Storage.Reply.unreadable),
          Effect.fail(down)
        ],
        meeting
      )
      expect(answers).toMatchObject([
        41,
        { _tag: "KeyReused" },
        { _tag: "InFlight" },
        { _tag: "ResultUnavailable" },
        down
      ])
      expect(handler.runs).toBe(0)
    })
  )

  it.scoped("whose lease is lost stops the handler", () =>
    Effect.gen(function* () {
      const [calls, door, lost] = [[] as Array<string>, yield* gate, yield* Deferred.make<never, ClaimLost>()]
      const running = yield* Effect.fork(leasing(calls, lost)(withIdempotency(door.pass, job)))
      const error = new ClaimLost({ key: jobKey, reason: "taken" })
      yield* Effect.zipRight(door.reached, Deferred.fail(lost, error))
      expect(yield* Fiber.await(running)).toEqual(Exit.fail(error))
      expect([door.interrupted, calls]).toEqual([true, ["release"]])
    })
  )

  it.scoped("gives the guard its defaults, and an interrupted handler has that grace", () =>
    Effect.gen(function* () {
      const [calls, door] = [[] as Array<string>, yield* gate]
      const running = yield* Effect.fork(
        leasing(calls, Effect.never, { grace: "3 seconds" })(withIdempotency(door.pass, job))
      )
      yield* Effect.zipRight(door.reached, Fiber.interruptFork(running))
      yield* TestClock.adjust("2999 millis")
      expect(Option.isNone(yield* Fiber.poll(running))).toBe(true)
      yield* TestClock.adjust("1 millis")
      yield* Fiber.await(running)
      expect([door.interrupted, calls]).toEqual([true, ["release"]])
    })
  )

  it.effect("gives a handler the downstreamKey that a real Storage would", () =>
    Effect.gen(function* () {
      const call = withIdempotency(downstreamKey, { ...job, success: Schema.String })
      expect(yield* leasing([])(call)).toBe(yield* Effect.provide(call, MemoryStorage.layer()))
    })
  )
})
