import { PgClient } from "@effect/sql-pg"
import { Effect, Exit, Fiber, Layer, Scope } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { describe, expect, it } from "vitest"
import { entries as ways } from "./contract.js"
import { ids, makeGate, messages, patient, query, type World } from "./harness.js"
import { scenario } from "./scenario.js"

type Handler = Effect.Effect<void, unknown, unknown>

const forms = {
  "Inbox.withIdempotency": ({ name }: World, handler: Handler, options = {}) =>
    ways.inbox("k", handler, { name, ...options }),
  "Inbox.batch": ({ name }: World, handler: Handler, options = {}) =>
    Effect.flatMap(Inbox.batch(() => handler, { name, ...options })(messages("k", "j")), Effect.all)
}

describe.each(Object.entries(forms))("%s", (_, deliver) => {
  it(
    "lets an interrupted handler finish and commit within its grace",
    scenario(function* (world) {
      const gate = makeGate()
      const first = yield* Effect.fork(deliver(world, Effect.zipRight(gate.pass, world.write("a"))))
      yield* gate.reached
      yield* Fiber.interruptFork(first)
      yield* world.observe("SELECT")
      yield* gate.open
      expect(Exit.isInterrupted(yield* Fiber.await(first))).toBe(true)
      expect(yield* world.entries).toEqual(["a"])
      yield* deliver(world, world.write("b"))
      expect(yield* world.entries).toEqual(["a"])
    })
  )

  it.each(["0 millis", "20 millis"])("rolls back when a grace of %s is over, and tries nothing more", (grace) =>
    scenario(function* (world) {
      const gate = makeGate()
      let runs = 0
      const handler = Effect.all([Effect.sync(() => runs++), world.write("a"), gate.pass], { discard: true })
      const first = yield* Effect.fork(deliver(world, handler, { grace }))
      yield* gate.reached
      expect(Exit.isInterrupted(yield* Fiber.interrupt(first))).toBe(true)
      expect([runs, yield* world.entries, yield* world.markers]).toEqual([1, [], []])
      yield* deliver(world, world.write("b"), { wait: "0 millis" })
      expect(yield* world.entries).toEqual(["b"])
    })()
  )

  it(
    "cancels the statement of a handler that is interrupted in it",
    scenario(function* (world) {
      const handler = Effect.all([world.write("a"), query("SELECT pg_sleep(600)")], { discard: true })
      const first = yield* Effect.fork(deliver(world, handler, { grace: "0 millis" }))
      yield* world.blockedOn("Timeout")
      yield* Fiber.interrupt(first)
      yield* deliver(world, world.write("b"))
      expect(yield* world.entries).toEqual(["b"])
    })
  )

  it(
    "rolls back a handler that outruns maxRun",
    scenario(function* (world) {
      const hang = Effect.zipRight(Effect.uninterruptible(world.write("a")), Effect.never)
      const error = yield* Effect.flip(deliver(world, hang, { maxRun: "50 millis" }))
      expect(error).toMatchObject({ _tag: "ClaimLost", reason: "maxRun" })
      yield* deliver(world, world.write("b"), { wait: "0 millis" })
      expect(yield* world.entries).toEqual(["b"])
    })
  )

  it(
    "can be interrupted while it waits for a connection, and gives back the one that comes late",
    scenario(
      function* (world) {
        const taken = yield* Scope.make()
        yield* Scope.extend((yield* PgClient.PgClient).reserve, taken)
        const error = yield* Effect.flip(Effect.timeout(deliver(world, world.write("a")), "30 millis"))
        expect(error._tag).toBe("TimeoutException")
        yield* Scope.close(taken, Exit.void)
        yield* deliver(world, world.write("b"))
        expect(yield* world.entries).toEqual(["b"])
      },
      { client: { maxConnections: 1 } }
    )
  )

  it(
    "lets a running handler commit when its Layer closes, and then refuses messages",
    scenario(function* (world) {
      const scope = yield* Scope.make()
      const context = yield* Layer.buildWithScope(PostgresStorage.layer({ table: world.name, ...patient }), scope)
      const gate = makeGate()
      const call = Effect.provide(deliver(world, Effect.zipRight(gate.pass, world.write("a"))), context)
      const first = yield* Effect.fork(call)
      yield* gate.reached
      const closing = yield* Effect.fork(Scope.close(scope, Exit.void))
      yield* world.observe("SELECT")
      yield* gate.open
      yield* Fiber.join(Fiber.zip(first, closing))
      expect(yield* world.entries).toEqual(["a"])
      expect(yield* Effect.flip(call)).toMatchObject({ _tag: "StorageError", handlerRan: false })
    })
  )
})

it(
  "writes once and leaks nothing, wherever an interruption falls",
  scenario(function* ({ entries, name, write }) {
    const all = ids(120)
    const inbox = Inbox.withIdempotency(({ id }: { id: string }) => write(id), { name, grace: "0 millis" })
    // Effect cancels an interrupted statement by backend, and a late cancel can fail that backend's next statement.
    const insist = (id: string) => Effect.retry(inbox({ id }), { times: 20 })
    const turn = Effect.async<void>((resume) => void setImmediate(() => resume(Effect.void)))
    for (const [n, id] of all.entries()) {
      const fiber = yield* Effect.fork(inbox({ id }))
      yield* n % 2 === 0 ? Effect.replicateEffect(turn, n) : Effect.sleep(n / 20)
      yield* Fiber.interrupt(fiber)
      yield* insist(id)
    }
    expect(yield* entries).toEqual(all)
  })
)
