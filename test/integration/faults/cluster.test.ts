import calculateSlot from "cluster-key-slot"
import { Effect, Exit, Fiber, Schedule, Stream } from "effect"
import { Storage, withOutcome } from "effect-idempotency"
import { describe, expect, it } from "vitest"
import { type RedisCluster, startRedisCluster } from "../../../scripts/servers/index.js"
import { withClients } from "../../../scripts/servers/redis.js"
import { keyOf, messageIds, operationName } from "../../processes/messages.js"
import { layerOf } from "../../processes/store.js"
import { own, report } from "./run.js"

const deliver = (id: string) => withOutcome(Effect.void, { name: operationName, key: id })
const deliverAll = (ids: ReadonlyArray<string>) => Effect.forEach(ids, deliver, { concurrency: "unbounded" })

const runOn = <A, E>(
  { nodes }: RedisCluster,
  program: Effect.Effect<A, E, Storage.Storage>,
  options?: Storage.Options
) =>
  Effect.runPromise(Effect.provide(program, layerOf({ kind: "cluster", nodes }, { timeout: "10 minutes", ...options })))

// The first node starts with the first third of the slots.
const isOnFirstNode = (id: string) => calculateSlot(keyOf(id)) < 16_384 / 3

describe("Redis Cluster", () => {
  it("spreads keys over its nodes, even keys with one hash tag, and lists them all", async () => {
    const cluster = await own(startRedisCluster())
    const ids = messageIds(6000).map((id) => `{tenant}${id}`)
    const listed = await runOn(cluster, Effect.zipRight(deliverAll(ids), Stream.runCollect(Storage.list())))

    const keysByNode = await withClients(cluster.nodes, (clients) =>
      Promise.all(clients.map((client) => client.keys("*")))
    )
    report({ keysByNode: keysByNode.map((keys) => keys.length) })
    for (const keys of keysByNode) expect(keys.length).toBeGreaterThan(1800)
    expect(keysByNode.flat()).toHaveLength(6000)
    expect(new Set([...listed].map(({ key }) => key))).toEqual(new Set(keysByNode.flat()))
  })

  it("serves the other nodes' keys while one node is silent", async () => {
    const cluster = await own(startRedisCluster())
    const client = (...args: Array<string>) =>
      Effect.promise(() => withClients([cluster.nodes[0]!], ([node]) => node!.call("CLIENT", ...args)))
    const ids = messageIds(6000)
    const program = Effect.gen(function* () {
      yield* client("PAUSE", "3600000", "WRITE")
      // Mixed together, and more than fit in the batches under way. None can time out within this test.
      const fibers = yield* Effect.forEach(ids, (id) => Effect.fork(deliver(id)))
      const [silent, others] = [true, false].map((wanted) => fibers.filter((_, i) => isOnFirstNode(ids[i]!) === wanted))
      yield* Effect.forEach(others!, Fiber.join)
      expect(silent!.filter((fiber) => fiber.unsafePoll() !== null)).toEqual([])

      yield* client("UNPAUSE")
      expect((yield* Effect.forEach(fibers, Fiber.join)).filter(({ replayed }) => replayed)).toEqual([])
    })
    await runOn(cluster, program, { timeout: "1 hour", claimTtl: "1 hour" })
  })

  it("serves the other nodes' keys while one node is dead", async () => {
    const cluster = await own(startRedisCluster())
    // Otherwise the living nodes themselves soon refuse every key.
    await withClients(cluster.nodes, (clients) =>
      Promise.all(clients.map((client) => client.config("SET", "cluster-require-full-coverage", "no")))
    )
    const ids = messageIds(300)
    const program = Effect.gen(function* () {
      yield* deliver("before")
      yield* Effect.promise(cluster.nodes[0]!.kill)
      const exits = yield* Effect.forEach(ids, (id) => Effect.exit(Effect.mapError(deliver(id), ({ _tag }) => _tag)), {
        concurrency: "unbounded"
      })
      const handled = Exit.succeed({ value: undefined, replayed: false })
      expect(exits).toEqual(ids.map((id) => (isOnFirstNode(id) ? Exit.fail("StorageError") : handled)))

      yield* Effect.promise(cluster.nodes[0]!.restart)
      const again = yield* Effect.forEach(ids, (id) => Effect.retry(deliver(id), Schedule.spaced("100 millis")))
      expect(again.map(({ replayed }) => replayed)).toEqual(ids.map((id) => !isOnFirstNode(id)))
    })
    await runOn(cluster, program)
  })
})
