import { Clock, Context, Effect, Exit, FastCheck as fc, Layer, Scope } from "effect"
import { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import * as PostgresStorage from "effect-idempotency/postgres"
import * as RedisStorage from "effect-idempotency/redis"
import { setTimeout as sleep } from "node:timers/promises"
import { isDeepStrictEqual } from "node:util"
import { describe, expect, it, onTestFinished } from "vitest"
import { startRedis } from "../../scripts/servers/index.js"
import { pgClient, unique } from "../support/storages.js"

// Random sequences run on a real store and on the memory backend, which must agree on every answer.
// MODEL_SEED and MODEL_RUNS explore further.
const seed = Number(process.env["MODEL_SEED"] ?? 1)
const numRuns = Number(process.env["MODEL_RUNS"] ?? 100)

// A lifetime either outlasts the test or is waited out before the next step, so the machine's speed cannot matter.
const brief = 3
const hour = 3_600_000

// Text that means something to SQL, array literals, LIKE, globs, Lua or the stores' own record formats.
const fragments = [
  ..."|'\"\\{},%_*?[]^-:;$ \t\n\r",
  ..."aAéß漢😀\u0001\u007f\u0301\u2028\ufeff\uffff",
  ...String.raw`NULL $1 $$ $& -- \u0000 \x00 ]] %s 1|p| 1|c|1700000000000|a| 0 1 OOM`.split(" ")
]
const text = fc.array(fc.constantFrom(...fragments), { maxLength: 6 }).map((parts) => parts.join(""))
const outcome = fc.oneof(
  { weight: 8, arbitrary: text },
  { weight: 1, arbitrary: fc.fullUnicodeString().map((any) => any.replaceAll("\0", "")) },
  { weight: 1, arbitrary: text.map((part) => part.repeat(2000)) }
)

// Some are prefixes of others, or differ only in case.
const owners = ["a", "ab", "A", "-_0"]
const keyIndex = fc.nat(2)
const ownerIndex = fc.nat(owners.length - 1)

const move = fc.oneof(
  { weight: 3, arbitrary: fc.record({ _tag: fc.constant("Claim" as const), key: keyIndex, owner: ownerIndex }) },
  { weight: 2, arbitrary: fc.record({ _tag: fc.constant("Release" as const), key: keyIndex, owner: ownerIndex }) },
  {
    weight: 2,
    arbitrary: fc.record({
      _tag: fc.constant("Confirm" as const),
      key: keyIndex,
      owner: ownerIndex,
      outcome,
      retention: fc.constantFrom(Infinity, 72 * hour, brief, brief)
    })
  }
)

const step = fc.oneof(
  { weight: 4, arbitrary: fc.record({ batch: fc.tuple(move) }) },
  { weight: 4, arbitrary: fc.record({ batch: fc.array(move, { minLength: 2, maxLength: 6 }) }) },
  { weight: 2, arbitrary: fc.record({ forget: keyIndex, force: fc.boolean() }) },
  {
    weight: 1,
    arbitrary: fc.record({
      list: keyIndex,
      letters: fc.nat(4),
      state: fc.constantFrom(undefined, "inFlight" as const, "processed" as const)
    })
  }
)

const sequence = fc.record({
  keys: fc.uniqueArray(text, { minLength: 3, maxLength: 3 }),
  // A renewal is the same claim again, so these belong to the owner.
  claims: fc.tuple(
    ...owners.map((owner) =>
      fc.record({
        owner: fc.constant(owner),
        holder: text,
        fingerprint: fc.constantFrom(undefined, "f", "F-_1"),
        ttl: fc.constantFrom(hour, 5 * hour, brief)
      })
    )
  ),
  steps: fc.array(step, { minLength: 1, maxLength: 25, size: "max" })
})

type Sequence = typeof sequence extends fc.Arbitrary<infer Value> ? Value : never

/** What has happened to one key. */
type History = ReadonlyArray<Storage.Operation | "wait">

const inHours = (millis: number) => Math.abs(Math.round(millis / hour))

/** A reply, with its times rounded to what two clocks can agree on. */
const comparableReply = (reply: Storage.Reply) =>
  reply._tag === "Held" ? { ...reply, age: inHours(reply.age), expiresIn: inHours(reply.expiresIn) } : { ...reply }

const comparableRecord = (record: Storage.StoredRecord | undefined) =>
  record && {
    key: record.key,
    state: record.state,
    holder: record.holder,
    fingerprint: record.fingerprint,
    outcome: record.outcome,
    age: inHours(Date.now() - record.since!),
    lifetime: record.expiresAt && inHours(record.expiresAt - record.since!)
  }

const execute = (backend: Storage.Backend, operations: ReadonlyArray<Storage.Operation>) => {
  const replies = backend.execute(operations)
  return Effect.isEffect(replies) ? replies : Effect.succeed(replies)
}

/** Plays a history on a new memory backend, whose time moves only at a "wait", and asks it a question. */
const afterHistory = <A>(history: History, ask: (model: Storage.Backend) => Effect.Effect<A, unknown>) => {
  let time = Date.now()
  const clock: Clock.Clock = Object.assign(Clock.make(), {
    unsafeCurrentTimeMillis: () => time,
    currentTimeMillis: Effect.sync(() => time)
  })
  return Effect.gen(function* () {
    const model = yield* MemoryStorage.backend({ maxBytes: 1 << 30 })
    for (const event of history) {
      if (event === "wait") time += brief + 1
      else yield* execute(model, [event])
    }
    return yield* ask(model)
  }).pipe(Effect.scoped, Effect.withClock(clock), Effect.runSync)
}

const recordAfter = (history: History, key: string) =>
  comparableRecord(afterHistory(history, (model) => model.inspect(key)))

/** A record does not show its owner, but refuses every other owner's confirm. */
const ownerAfter = (history: History, key: string) =>
  owners.find((owner) => {
    const confirm = { _tag: "Confirm", key, owner, fingerprint: undefined, outcome: "", retention: hour } as const
    return afterHistory(history, (model) => execute(model, [confirm]))[0]!._tag === "Accepted"
  })

type Answered = { operation: Storage.Operation; reply: Storage.Reply }

/** A store may apply a batch in any order. These are the orders in which the model gives the same replies. */
const agreeingOrders = (history: History, answered: ReadonlyArray<Answered>): Array<History> =>
  answered.length === 0
    ? [history]
    : answered.flatMap(({ operation, reply }, index) => {
        const [expected] = afterHistory(history, (model) => execute(model, [operation]))
        if (!isDeepStrictEqual(comparableReply(reply), comparableReply(expected!))) return []
        return agreeingOrders([...history, operation], answered.toSpliced(index, 1))
      })

/** Runs a sequence on `store`, and notes in `seen` which situations it met. */
const check = async (store: Storage.Backend, { claims, steps, ...generated }: Sequence, seen: Set<string>) => {
  const prefix = `${unique()}:`
  const keys = generated.keys.map((key) => prefix + key)
  // For each key, every history that fits what the store has said so far. All of them show the same record.
  const histories = new Map(keys.map((key): [string, Array<History>] => [key, [[]]]))
  const modelRecord = (key: string) => recordAfter(histories.get(key)![0]!, key)

  const narrow = async (key: string, candidates: Array<History>) => {
    const record = comparableRecord(await Effect.runPromise(store.inspect(key)))
    expect(candidates.map((history) => recordAfter(history, key))).toContainEqual(record)
    const fitting = candidates.filter((history) => isDeepStrictEqual(recordAfter(history, key), record))
    histories.set(key, [...new Map(fitting.map((history) => [ownerAfter(history, key), history])).values()])
  }

  const applyBatch = async (operations: Array<Storage.Operation>) => {
    const replies = await Effect.runPromise(execute(store, operations))
    expect(replies).toHaveLength(operations.length)
    const lifetimes = operations.map((sent) =>
      sent._tag === "Claim" ? sent.ttl : sent._tag === "Confirm" && sent.retention
    )
    if (lifetimes.includes(brief)) await sleep(brief + 5)
    for (const key of new Set(operations.map((operation) => operation.key))) {
      const all = operations
        .map((operation, i) => ({ operation, reply: replies[i]! }))
        .filter((it) => it.operation.key === key)
      // Nothing else uses the key, so only another operation of this batch can have locked one out.
      const answered = all.filter(({ reply }) => reply._tag !== "Locked")
      expect(answered).not.toHaveLength(0)
      const orders = histories.get(key)!.flatMap((history) => agreeingOrders(history, answered))
      if (orders.length === 0) expect.fail(`No order of the batch explains ${JSON.stringify(all)}`)

      for (const { operation, reply } of answered) seen.add(`${operation._tag} ${reply._tag}`)
      if (answered.length > 1) seen.add("repeated key")
      if (recordAfter(orders[0]!, key) && !recordAfter([...orders[0]!, "wait"], key)) seen.add("expiry")
      await narrow(
        key,
        orders.map((history) => [...history, "wait"])
      )
    }
  }

  const forget = async (key: string, force: boolean) => {
    const answer = await Effect.runPromise(store.forget(key, force))
    expect(answer).toBe(afterHistory(histories.get(key)![0]!, (model) => model.forget(key, force)))
    seen.add(`forget ${answer}`)
    await narrow(key, answer === "forgotten" ? [[]] : histories.get(key)!)
  }

  const list = async (start: string, state: Storage.State | undefined) => {
    const found = new Map<string, unknown>()
    let cursor: string | undefined
    do {
      const page = await Effect.runPromise(store.list({ prefix: start, state, cursor }))
      for (const record of page.records) {
        if (record.state === (state ?? record.state)) found.set(record.key, comparableRecord(record))
      }
      cursor = page.cursor
    } while (cursor !== undefined)
    const expected = keys.flatMap(
      (key) => afterHistory(histories.get(key)![0]!, (model) => model.list({ prefix: start, state, cursor })).records
    )
    expect(found).toEqual(new Map(expected.map(({ key }) => [key, modelRecord(key)])))
    if (found.size > 0 && start !== prefix) seen.add("list by a prefix")
  }

  for (const next of steps) {
    if ("forget" in next) await forget(keys[next.forget]!, next.force)
    else if ("list" in next)
      await list(prefix + [...generated.keys[next.list]!].slice(0, next.letters).join(""), next.state)
    else await applyBatch(next.batch.map((made) => ({ ...made, ...claims[made.owner]!, key: keys[made.key]! })))
  }
  // A write must not have touched any key but its own.
  for (const key of keys) await narrow(key, histories.get(key)!)
}

const backendOf = async (layer: Layer.Layer<Storage.Storage, unknown>) => {
  const scope = Effect.runSync(Scope.make())
  onTestFinished(() => Effect.runPromise(Scope.close(scope, Exit.void)))
  return Context.get(await Effect.runPromise(Layer.buildWithScope(layer, scope)), Storage.Storage).backend
}

const agreesWithModel = async (store: Storage.Backend, options: fc.Parameters<[Sequence]> = {}) => {
  const seen = new Set<string>()
  await fc.assert(
    fc.asyncProperty(sequence, (generated) => check(store, generated, seen)),
    { seed, numRuns, ...options }
  )
  expect([...seen].sort()).toEqual([
    "Claim Accepted",
    "Claim Held",
    "Claim Processed",
    "Confirm Accepted",
    "Confirm Taken",
    "Release Accepted",
    "expiry",
    "forget absent",
    "forget forgotten",
    "forget inFlight",
    "list by a prefix",
    "repeated key"
  ])
}

describe("random operation sequences, against the memory backend", { timeout: 900_000 }, () => {
  const timeout = "2 minutes"

  it("get the same answers from Redis", async () => {
    // A listing scans the whole server, so this one is not shared.
    const server = await startRedis()
    onTestFinished(server.stop)
    await agreesWithModel(await backendOf(RedisStorage.layer({ url: server.url, keyPrefix: "a*[p]?\\:", timeout })))
  })

  it("get the same answers from Postgres", async () => {
    // A sweeper's locks would be a second reason for `Locked`.
    const layer = PostgresStorage.layer({ table: unique(), sweepInterval: "1 day", timeout })
    await agreesWithModel(await backendOf(Layer.provide(layer, pgClient({ maxConnections: 1 }))))
  })

  it.each<[string, (operation: Storage.Operation) => Storage.Operation]>([
    ["ignores the case of owners", (sent) => ({ ...sent, owner: sent.owner.toLowerCase() })],
    ["never expires a result", (sent) => (sent._tag === "Confirm" ? { ...sent, retention: Infinity } : sent)],
    [
      "cuts results at a bar",
      (sent) => (sent._tag === "Confirm" ? { ...sent, outcome: sent.outcome.split("|")[0]! } : sent)
    ]
  ])("catch a store that %s", async (_, distort) => {
    const sound = await backendOf(MemoryStorage.layer())
    const broken = {
      ...sound,
      execute: (operations: ReadonlyArray<Storage.Operation>) => sound.execute(operations.map(distort))
    }
    await expect(agreesWithModel(broken, { endOnFailure: true })).rejects.toThrow("Property failed")
  })
})
