import { describe, expect } from "@effect/vitest"
import { Config, ConfigProvider, Effect, Redacted, Stream } from "effect"
import { Storage, withIdempotency, withOutcome } from "effect-idempotency"
import * as RedisStorage from "effect-idempotency/redis"
import { Redis, type RedisOptions } from "ioredis"
import { inspect } from "node:util"
import { inject } from "vitest"
import { startRedis } from "../../scripts/servers/index.js"
import { counter, defectOf, job, jobKey, numbered, together } from "../support/handlers.js"
import { entryOf, live, patient, reaches, start } from "../support/scenario.js"
import { unique } from "../support/storages.js"
import { faultyProxy, owned } from "../support/wire.js"

const url = inject("redisUrl")
const connect = (to: string, options: RedisOptions = {}) =>
  Effect.acquireRelease(
    Effect.sync(() => new Redis(to, options)),
    (client) => Effect.sync(() => client.disconnect())
  )
const worker = (options: Partial<RedisStorage.UrlOptions> = {}) =>
  start(RedisStorage.layer({ url, keyPrefix: `${unique()}:`, ...patient, ...options }))
const ownServer = (...args: Array<string>) => owned(() => startRedis({ args }))
const listed = Effect.map(Stream.runCollect(Storage.list()), (entries) => [
  ...new Set(Array.from(entries, ({ key }) => key))
])

describe.concurrent("the Redis Layer", () => {
  live("refuses a server that can evict keys, unless that is allowed", function* () {
    const server = yield* ownServer()
    const admin = yield* connect(server.url)
    const startsWith = (maxmemory: string, policy: string, allowEviction?: boolean) =>
      Effect.promise(() =>
        admin
          .call("CONFIG", "SET", "maxmemory", maxmemory)
          .then(() => admin.call("CONFIG", "SET", "maxmemory-policy", policy))
      ).pipe(
        Effect.zipRight(worker({ url: server.url, allowEviction })),
        Effect.match({ onSuccess: () => "started", onFailure: (error) => error.message })
      )
    for (const policy of ["volatile-lru", "allkeys-lfu"])
      expect(yield* startsWith("64mb", policy)).toMatch(new RegExp(`${policy}.*allowEviction`))
    const allowed = [
      startsWith("64mb", "allkeys-lru", true),
      startsWith("64mb", "noeviction"),
      startsWith("0", "allkeys-lru")
    ]
    expect(yield* Effect.all(allowed)).toEqual(Array(3).fill("started"))
  })

  live("carries on when the script cache is flushed, before a call and during one", function* () {
    const server = yield* ownServer()
    const [admin, a, handler] = [yield* connect(server.url), yield* worker({ url: server.url }), counter()]
    const flush = Effect.promise(() => admin.script("FLUSH"))
    const calls = together(100, (i) => withIdempotency(Effect.zipRight(flush, handler.run), { ...job, key: `k${i}` }))
    yield* a.run(Effect.all([calls, flush, calls, flush]))
    expect([handler.runs, (yield* a.run(listed)).length]).toEqual([100, 100])
  })

  live("out of memory, it records finished work, answers duplicates and refuses new keys", function* () {
    const server = yield* ownServer()
    const [admin, a] = [yield* connect(server.url), yield* worker({ url: server.url })]
    const fill = Effect.as(
      Effect.promise(() => admin.call("CONFIG", "SET", "maxmemory", "1")),
      1
    )
    yield* a.run(withIdempotency(fill, numbered))
    const results = yield* a.run(
      together(3, (i) => Effect.merge(withIdempotency(Effect.succeed(2), { ...numbered, key: i === 1 ? "new" : "k" })))
    )
    expect(results).toMatchObject([1, { _tag: "StorageError", detail: expect.stringContaining("OOM") }, 1])
  })

  for (const lost of ["claim", "confirm"]) {
    live(`the reply to a ${lost} is lost and the command resent: one run`, function* (logs) {
      const proxy = yield* faultyProxy(url)
      const [a, handler] = [yield* worker({ url: proxy.url, wait: "0 millis" }), counter()]
      yield* a.run(withIdempotency(Effect.void, { ...job, key: "loads the script" }))
      const loseReplyTo = (step: string) => Effect.sync(() => step === lost && proxy.dropNextReply())
      const call = withOutcome(Effect.zipLeft(handler.next, loseReplyTo("confirm")), numbered)
      expect(yield* a.run(Effect.zipRight(loseReplyTo("claim"), call))).toEqual({ value: 1, replayed: false })
      expect([yield* a.run(call), logs]).toEqual([{ value: 1, replayed: true }, []])
    })
  }

  live("fails a claim in an outage, and recovers by itself", function* () {
    const [proxy, keyPrefix, handler] = [yield* faultyProxy(url), `${unique()}:`, counter()]
    const a = yield* Effect.retry(worker({ url: proxy.url, keyPrefix, timeout: "500 millis" }), { times: 100 })
    const call = a.run(withIdempotency(handler.next, numbered))
    proxy.blackHole()
    expect([yield* Effect.flip(call), handler.runs]).toMatchObject([{ _tag: "StorageError" }, 0])
    proxy.restore()
    expect(yield* Effect.retry(call, { while: (error) => error._tag === "StorageError" })).toBe(1)
    yield* (yield* worker({ keyPrefix })).run(reaches(jobKey, "processed"))
  })

  live("keyPrefix keeps applications apart, and stays out of sight", function* () {
    const [base, admin, handler] = [unique(), yield* connect(url), counter()]
    const workers = yield* Effect.forEach([`${base}*[a]:`, `${base}a:`], (keyPrefix) => worker({ keyPrefix }))
    for (const [index, on] of workers.entries()) {
      expect(yield* on.run(Effect.all([withIdempotency(handler.next, numbered), listed]))).toEqual([
        index + 1,
        [jobKey]
      ])
    }
    expect(yield* Effect.promise(() => admin.get(`${base}a:${jobKey}`))).toMatch(/^1\|p\|.*\|2$/)
  })

  live("leaves a foreign value or type alone, and serves the rest of its batch", function* () {
    const keyPrefix = `${unique()}:`
    const [admin, a, handler] = [yield* connect(url, { keyPrefix }), yield* worker({ keyPrefix }), counter()]
    const values = ["", "0", "1", "abc", "2|p|1700000000000|owner||1", "1|c|broken", "x".repeat(100)]
    const stored = (i: number) => `idempotency:effect:job:k${i}`
    yield* Effect.promise(() =>
      Promise.all([...values.map((value, i) => admin.set(stored(i), value)), admin.hset(stored(7), "a", "b")])
    )
    const results = yield* a.run(
      together(10, (i) => Effect.merge(withIdempotency(handler.next, { ...numbered, key: `k${i}` })))
    )
    expect(results.slice(0, 8)).toMatchObject(Array(8).fill({ _tag: "ResultUnavailable", reason: "unreadable" }))
    expect(results.slice(8).sort()).toEqual([1, 2])
    expect(yield* Effect.promise(() => admin.mget(values.map((_, i) => stored(i))))).toEqual(values)
    expect(yield* a.run(Effect.all([entryOf(stored(7)), Storage.forget(stored(7))]))).toMatchObject([
      { state: "unreadable" },
      true
    ])
  })

  live("refuses a url that is not one, without repeating it", function* () {
    for (const bad of [
      undefined,
      "",
      "undefined",
      "redis://",
      "postgres://user:hunter2@127.0.0.1/db",
      "redis://:hunter2@127.0.0.1:port"
    ]) {
      const message = yield* defectOf(worker({ url: bad as string }))
      expect(message).toContain("redis://host:port")
      expect(message).not.toContain("hunter2")
    }
    yield* (yield* worker({ url: Redacted.make(` ${url.replace("redis", "REDIS")}\n`) })).run(
      withIdempotency(Effect.void, job)
    )
  })

  live("fails to start on a server that refuses, is silent or wants another password", function* () {
    const [refusing, silent, guarded] = [
      yield* faultyProxy(url),
      yield* faultyProxy(url),
      yield* ownServer("--requirepass", "right")
    ]
    refusing.refuse()
    silent.blackHole()
    const withPassword = (to: string) => to.replace("//", `//:${["hunter", 2].join("")}@`)
    const errors = yield* Effect.all([
      Effect.flip(worker({ url: withPassword(refusing.url) })),
      Effect.flip(worker({ url: withPassword(silent.url), timeout: "100 millis" })),
      Effect.flip(worker({ url: withPassword(guarded.url) }))
    ])
    expect(errors).toMatchObject(Array(3).fill({ _tag: "StorageError", operation: "start" }))
    expect(errors[2].detail).toContain("WRONGPASS")
    expect(inspect(errors, { depth: null, customInspect: false })).not.toContain("hunter2")
  })

  live("layerConfig reads its options from Config", function* () {
    const layer = RedisStorage.layerConfig({
      url: Config.redacted("URL"),
      keyPrefix: Config.string("PREFIX"),
      retention: Config.duration("KEEP"),
      timeout: Config.succeed(patient.timeout)
    })
    const startWith = (values: object) => Effect.withConfigProvider(start(layer), ConfigProvider.fromJson(values))
    const a = yield* startWith({ URL: url, PREFIX: unique(), KEEP: "1 hour" })
    expect(yield* a.run(Effect.zipRight(withIdempotency(Effect.void, job), entryOf(jobKey)))).toMatchObject({
      expiresAt: expect.any(Date)
    })
    expect(String(yield* Effect.flip(startWith({})))).toContain("URL")
  })

  for (const options of [
    {},
    { lazyConnect: true },
    { stringNumbers: true },
    { enableAutoPipelining: true },
    { enableOfflineQueue: false }
  ]) {
    live(`takes a user's client with ${JSON.stringify(options)}, and leaves it open`, function* () {
      const [client, handler] = [yield* connect(url, { ...options, keyPrefix: `${unique()}:` }), counter()]
      const a = yield* start(RedisStorage.layer({ client, ...patient }))
      expect(yield* a.run(together(3, () => withIdempotency(handler.next, numbered)))).toEqual([1, 1, 1])
      expect(yield* a.run(Effect.all([listed, entryOf(jobKey), entryOf("absent")]))).toMatchObject([
        [jobKey],
        { expiresAt: undefined },
        undefined
      ])
      yield* a.close
      expect(yield* Effect.promise(() => client.get(jobKey))).toMatch(/^1\|p\|/)
    })
  }

  live("does not ignore a keyPrefix that is given beside a client", function* () {
    const layer = RedisStorage.layer({ client: yield* connect(url), keyPrefix: "app:", ...patient } as never)
    expect(yield* defectOf(start(layer))).toContain("keyPrefix")
  })
})
