import { PgClient } from "@effect/sql-pg"
import { Context, Effect, Exit, Fiber, Layer, Schema, Scope } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import * as Outbox from "effect-idempotency/outbox"
import { describe, expect, it } from "vitest"
import { startProxy } from "../../../scripts/servers/index.js"
import { entries as ways } from "./contract.js"
import { checkPool, client, defectOf, ids, makeGate, messages, query, tags, type World } from "./harness.js"
import { scenario } from "./scenario.js"

/** A worker whose network can be broken. */
const behindProxy = ({ url, worker }: World) =>
  Effect.gen(function* () {
    const target = new URL(url)
    const proxy = yield* Effect.acquireRelease(
      Effect.promise(() => startProxy(Number(target.port))),
      ({ stop }) => Effect.promise(stop)
    )
    target.port = String(proxy.port)
    return { proxy, remote: yield* worker({ sweepInterval: "1 hour", client: { maxConnections: 1 } }, target.href) }
  })

describe("a broken connection", () => {
  it(
    "frees the key at once, and fails the run that held it",
    scenario(function* (world) {
      const { proxy, remote } = yield* behindProxy(world)
      const { name, write } = world
      const gate = makeGate()
      const first = yield* Effect.fork(
        remote(Effect.flip(ways.inbox("k", Effect.zipRight(write("a"), gate.pass), { name })))
      )
      yield* gate.reached
      proxy.cut()
      yield* ways.inbox("k", write("b"), { name })
      yield* gate.open
      expect(yield* Fiber.join(first)).toMatchObject({ _tag: "StorageError", operation: "commit", next: "retry" })
      yield* remote(ways.inbox("k", write("c"), { name }))
      expect(yield* world.entries).toEqual(["b"])
    })
  )

  it(
    "is how idle_in_transaction_session_timeout frees the key of a frozen worker",
    scenario(function* ({ entries, name, worker, write }) {
      const frozen = yield* worker()
      const gate = makeGate()
      const handler = Effect.all([write("a"), query("SET LOCAL idle_in_transaction_session_timeout = 20"), gate.pass])
      const first = yield* Effect.fork(frozen(Effect.flip(ways.inbox("k", handler, { name }))))
      yield* gate.reached
      yield* ways.inbox("k", write("b"), { name })
      yield* gate.open
      expect(yield* Fiber.join(first)).toMatchObject({ _tag: "StorageError", operation: "commit" })
      expect(yield* entries).toEqual(["b"])
    })
  )

  it(
    "is a failure when the commit's reply is lost, and the retry replays",
    scenario(function* (world) {
      const { proxy, remote } = yield* behindProxy(world)
      const { name, write } = world
      const resume = yield* world.stallCommits
      const call = remote(ways.inbox("k", write("a"), { name }))
      const first = yield* Effect.fork(Effect.flip(call))
      yield* world.blockedOn("Lock")
      proxy.cut()
      expect(yield* Fiber.join(first)).toMatchObject({ _tag: "StorageError", operation: "commit", handlerRan: true })
      yield* resume
      yield* remote(ways.inbox("k", write("b"), { name }))
      expect(yield* world.entries).toEqual(["a"])
    })
  )

  it(
    "runs no handler while Postgres is away, and recovers",
    scenario(function* (world) {
      const { proxy, remote } = yield* behindProxy(world)
      let runs = 0
      const handler = () => Effect.suspend(() => (runs++, world.write("a")))
      const batch = remote(Inbox.batch(handler, { name: world.name })(messages("a", "b")))
      proxy.refuse()
      const error = yield* Effect.flip(remote(ways.inbox("k", handler(), { name: world.name })))
      expect(error).toMatchObject({ _tag: "StorageError", operation: "claim", handlerRan: false })
      expect(tags(yield* batch)).toEqual(["StorageError", "StorageError"])
      expect(runs).toBe(0)
      proxy.restore()
      expect(tags(yield* batch)).toEqual(["ok", "ok"])
    })
  )
})

describe("the pool", () => {
  it(
    "serves 100 messages at once from one connection",
    scenario(
      function* ({ entries, name, write }) {
        const all = ids(50)
        const deliveries = [...all, ...all].map((id) => ways.inbox(id, write(id), { name }))
        yield* Effect.all(deliveries, { concurrency: "unbounded" })
        expect(yield* entries).toEqual(all)
      },
      { client: { maxConnections: 1 } }
    )
  )

  it(
    "fails a claim that gets no connection within the timeout, and undoes it when it lands late",
    scenario(function* ({ entries, name, worker, write }) {
      const hasty = yield* worker({ timeout: "300 millis", client: { maxConnections: 1 } })
      const taken = yield* Scope.make()
      yield* Scope.extend((yield* hasty(PgClient.PgClient)).reserve, taken)
      const error = yield* Effect.flip(hasty(ways.inbox("k", write("a"), { name })))
      expect(error).toMatchObject({ _tag: "StorageError", operation: "claim", handlerRan: false })
      yield* Scope.close(taken, Exit.void)
      yield* hasty(query("SELECT"))
      yield* ways.inbox("k", write("b"), { name })
      expect(yield* entries).toEqual(["b"])
    })
  )

  it(
    "is not reached by a fiber that outlives its handler, once another message has the connection",
    scenario(
      function* ({ entries, name, write }) {
        const outbox = yield* Layer.build(Outbox.layer({ source: "shop", table: `${name}_out` }))
        const late = makeGate()
        const enqueue = Effect.provide(Outbox.enqueue(Schema.String, { topic: "t", payload: "stray" }), outbox)
        let strays: Fiber.Fiber<Array<Exit.Exit<unknown, unknown>>> | undefined
        const stray = Effect.zipRight(late.pass, Effect.all([Effect.exit(write("stray")), Effect.exit(enqueue)]))
        yield* ways.inbox(
          "first",
          Effect.map(Effect.forkDaemon(stray), (fiber) => void (strays = fiber)),
          { name }
        )
        const second = Effect.gen(function* () {
          yield* late.open
          expect((yield* Effect.flatten(Fiber.await(strays!))).map(Exit.isFailure)).toEqual([true, true])
          yield* write("second")
        })
        yield* ways.inbox("second", second, { name })
        expect(yield* entries).toEqual(["second"])
      },
      { client: { maxConnections: 1 } }
    )
  )

  it(
    "is checked after each of these tests, by a check that can fail",
    scenario(
      function* ({ url }) {
        const sql = yield* PgClient.PgClient
        yield* query("BEGIN")
        yield* Effect.sleep("2 millis")
        expect(yield* defectOf(checkPool(sql, 1))).toMatch(/inside a transaction/)
        yield* query("ROLLBACK")
        const small = Context.get(yield* Layer.build(client(url, { maxConnections: 1 })), PgClient.PgClient)
        yield* small.reserve
        expect(yield* defectOf(checkPool(small, 1, 50))).toMatch(/leaked/)
      },
      { client: { maxConnections: 1 } }
    )
  )
})
