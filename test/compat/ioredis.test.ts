// What src/compat/ioredis.ts assumes about ioredis.
import { expect } from "@effect/vitest"
import { Effect } from "effect"
import { Cluster, Redis } from "ioredis"
import { Socket } from "node:net"
import { inject } from "vitest"
import { startRedisCluster } from "../../scripts/servers/index.js"
import { awaitedSockets, masterOf } from "../../src/compat/ioredis.js"
import { live } from "../support/scenario.js"
import { owned } from "../support/wire.js"

const connected = <C extends Redis | Cluster>(client: C) =>
  Effect.zipRight(
    Effect.addFinalizer(() => Effect.sync(() => client.disconnect())),
    Effect.promise(() => client.ping().then(() => client))
  )

live("a client has its unanswered commands in `commandQueue`, and its socket in `stream`", function* () {
  const client = yield* connected(new Redis(inject("redisUrl")))
  const answer = client.ping()
  const whileDue = awaitedSockets([client])
  yield* Effect.promise(() => answer)
  expect([whileDue, awaitedSockets([client])], "`commandQueue` or `stream` has changed").toEqual([
    [expect.any(Socket)],
    []
  ])
})

live("a Cluster has each slot's master first in `slots`", function* () {
  const { nodes } = yield* owned(() => startRedisCluster(2))
  const cluster = yield* connected(new Cluster([nodes[0]!.url]))
  const keys = ["a", "b", "c", "d"]
  yield* Effect.promise(() => Promise.all(keys.map((key) => cluster.set(key, ""))))
  for (const node of cluster.nodes("master")) {
    const address = `${node.options.host}:${node.options.port}`
    const stored = (yield* Effect.promise(() => node.keys("*"))).toSorted()
    const expected = keys.filter((key) => masterOf(cluster, key) === address)
    expect(stored, "`slots` has changed").toEqual(expected)
  }
})
