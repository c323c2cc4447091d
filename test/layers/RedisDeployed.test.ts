import { describe, expect } from "@effect/vitest"
import { Effect, Schema, Stream } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import * as RedisStorage from "effect-idempotency/redis"
import { Redis } from "ioredis"
import { readFileSync } from "node:fs"
import { vi } from "vitest"
import { startProxy, startRedis, startRedisCluster } from "../../scripts/servers/index.js"
import { counter, job, jobKey, together, untilClaimed } from "../support/handlers.js"
import { entryOf, eventually, live, patient, start } from "../support/scenario.js"
import { owned } from "../support/wire.js"

const connect = (url: string) =>
  Effect.acquireRelease(
    Effect.sync(() => new Redis(url)),
    (client) => Effect.sync(() => client.disconnect())
  )

const refusalOf = (options: RedisStorage.UrlOptions | RedisStorage.ClientOptions) =>
  Effect.map(Effect.flip(start(RedisStorage.layer({ ...options, ...patient }))), (error) => error.message)

describe.concurrent("a url that names one endpoint", () => {
  for (const masters of [1, 3]) {
    live(`of a cluster with ${masters} master(s) works with no option`, function* (logs) {
      const { url } = (yield* owned(() => startRedisCluster(masters))).nodes[0]!
      const [handler, options] = [counter(), { url, keyPrefix: "app:", ...patient }]
      const calls = together(100, (i) => withIdempotency(handler.run, { ...job, key: `k${i}` }))
      for (let round = 0; round < 2; round++) yield* Effect.provide(calls, RedisStorage.layer(options))
      const listed = yield* Effect.provide(Stream.runCollect(Storage.list()), RedisStorage.layer(options))
      expect([handler.runs, listed.length, logs]).toEqual([100, 100, []])
    })
  }

  live("of a cluster replays large results in full", function* () {
    const { url } = (yield* owned(() => startRedisCluster(1))).nodes[0]!
    const [a, handler] = [yield* start(RedisStorage.layer({ url, ...patient })), counter()]
    const result = (i: number) => Effect.as(handler.run, String(i).padEnd(200_000))
    const calls = together(300, (i) => withIdempotency(result(i), { ...job, key: `k${i}`, success: Schema.String }))
    const [first, replayed] = yield* a.run(Effect.all([calls, calls]))
    expect([replayed.filter((text, i) => text !== first[i]).length, handler.runs]).toEqual([0, 300])
  })

  live("of a cluster leaves a node's link that has gone silent, and finds its new address", function* () {
    const [first, second] = (yield* owned(() => startRedisCluster(2))).nodes
    const [proxy, admin] = [yield* owned(() => startProxy(second!.port)), yield* connect(second!.url)]
    const seed = yield* connect(first!.url)
    const announce = (port: number) =>
      Effect.zipRight(
        Effect.promise(() => admin.config("SET", "cluster-announce-port", port)),
        eventually(
          Effect.promise(() => seed.cluster("SLOTS")),
          (slots) => slots.flat(2).includes(port)
        )
      )
    yield* announce(proxy.port)
    const a = yield* untilClaimed(start(RedisStorage.layer({ url: first!.url, timeout: "1 second" })))
    const calls = (round: string) =>
      a.run(together(20, (i) => untilClaimed(withIdempotency(Effect.void, { ...job, key: `${round}${i}` }))))
    yield* calls("before")
    proxy.blackHole()
    yield* announce(second!.port)
    expect(yield* calls("after")).toHaveLength(20)
  })

  live("but a plain client on one of several shards is refused", function* () {
    const client = yield* connect((yield* owned(() => startRedisCluster())).nodes[0]!.url)
    expect(yield* refusalOf({ client })).toMatch(/one node of a Redis Cluster.*Give a Cluster client/)
  })
})

describe.concurrent("at start", () => {
  live("a server that does not give its eviction policy is refused, with what is unknown and the way on", function* () {
    const { url } = yield* owned(() => startRedis())
    const [client, admin] = [yield* connect(url), yield* connect(url)]
    yield* Effect.promise(() => client.ping())
    vi.spyOn(client, "info").mockResolvedValue("# Memory\r\nused_memory:1\r\n")
    yield* Effect.promise(() => admin.call("ACL", "SETUSER", "app", "on", ">pw", "~*", "+@all", "-info"))
    const denied = url.replace("//", "//app:pw@")
    for (const options of [{ client }, { url: denied }]) {
      const refusal = yield* refusalOf(options)
      expect(refusal).toMatch(/INFO does not give its eviction policy.*provider.*allowEviction: true/)
      expect(refusal).not.toContain("noeviction")
      yield* Effect.provide(withIdempotency(Effect.void, job), RedisStorage.layer({ ...options, allowEviction: true }))
    }
  })

  live("the manual's privileges are enough, and each one that a call needs is named when it is missing", function* () {
    const { url } = yield* owned(() => startRedis())
    const admin = yield* connect(url)
    const manual = readFileSync(new URL("../../docs/storage.md", import.meta.url), "utf8")
    const grants = /^ACL SETUSER app on >\S+ (.*)$/m.exec(manual)![1]!.split(" ")
    const asUser = (...rules: Array<string>) =>
      Effect.as(
        Effect.promise(() => admin.call("ACL", "SETUSER", "app", "reset", "on", ">pw", ...rules)),
        { url: url.replace("//", "//app:pw@") }
      )

    for (const command of ["eval", "evalsha", "time", "mget", "set", "mset", "del", "pexpire", "pttl"]) {
      const refusal = yield* refusalOf(yield* asUser(...grants, `-${command}`))
      expect(refusal).toContain(command.startsWith("eval") ? `'${command}'` : `may not run ${command.toUpperCase()}.`)
    }
    const otherKeys = grants.map((rule) => (rule.startsWith("~") ? "~other:*" : rule))
    expect(yield* refusalOf(yield* asUser(...otherKeys))).toContain('keys that start with "idempotency:"')

    const a = yield* start(RedisStorage.layer({ ...(yield* asUser(...grants)), ...patient }))
    const operate = Effect.all([entryOf(jobKey), Stream.runCount(Storage.list()), Storage.forget(jobKey)])
    yield* a.run(withIdempotency(Effect.void, job))
    expect(yield* a.run(operate)).toMatchObject([{ state: "processed" }, 1, true])
    expect(yield* Effect.promise(() => admin.dbsize())).toBe(0)
  })
})
