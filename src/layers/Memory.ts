import * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { getHeapStatistics } from "node:v8"
import { toCount } from "../core/options.js"
import * as Storage from "../Storage.js"
import { type Backend, type Claim, type Confirm, type Operation, Reply, type StoredRecord } from "../core/Backend.js"
import { failed } from "../core/failure.js"
import { type MemoryRecord, Records } from "./memory/Records.js"

/** When the store is full. It then refuses new keys with `StorageError`, rather than forget old ones. */
export interface Capacity {
  /** Default 10,000,000. */
  readonly maxKeys?: number | undefined
  /** By an estimate that errs on the high side. Default: a third of the heap limit. */
  readonly maxBytes?: number | undefined
}

/** The memory Layer's options. */
export interface Options extends Storage.Options, Capacity {}

/**
 * Storage inside this process, for tests and single-process programs. It follows Effect's Clock, so `TestClock` works.
 * Its records end with the Layer: provide it once, around the whole program.
 */
export const layer = (options: Options = {}): Layer.Layer<Storage.Storage> => Storage.layer(backend(options), options)

const idleSweepMillis = 1000

/** The bare store. Several `Storage.layer`s over one backend act as several workers that share a server. */
export const backend = (capacity: Capacity = {}): Effect.Effect<Backend, never, Scope.Scope> =>
  Effect.gen(function* () {
    const maxKeys = toCount("maxKeys", capacity.maxKeys ?? 10_000_000)
    const maxBytes = toCount("maxBytes", capacity.maxBytes ?? Math.floor(getHeapStatistics().heap_size_limit / 3))
    const clock = yield* Effect.clock
    const records = new Records()
    // Operations sweep too. This frees an idle store, and never keeps the process alive.
    const sweeper = setInterval(() => records.sweep(clock.unsafeCurrentTimeMillis()), idleSweepMillis).unref()
    yield* Effect.addFinalizer(() => Effect.sync(() => clearInterval(sweeper)))

    const isFull = (): boolean => records.byKey.size >= maxKeys || records.bytes >= maxBytes

    const claim = ({ fingerprint, holder, key, owner, ttl }: Claim, now: number): Reply => {
      const record = records.live(key, now)
      if (record === undefined) {
        if (isFull()) records.scan(now)
        if (isFull()) return failed("the memory store is full: set a retention, or raise maxKeys or maxBytes")
        records.add({ key, owner, since: now, expiresAt: now + ttl, holder, fingerprint, outcome: undefined })
        return Reply.accepted
      }
      const { expiresAt, outcome, since } = record
      if (outcome !== undefined) return { _tag: "Processed", fingerprint: record.fingerprint, outcome }
      if (record.owner !== owner) {
        return { _tag: "Held", fingerprint: record.fingerprint, age: now - since, expiresIn: expiresAt - now }
      }
      record.expiresAt = now + ttl
      return Reply.accepted
    }

    const confirm = ({ fingerprint, key, outcome, owner, retention }: Confirm, now: number): Reply => {
      let record = records.live(key, now)
      if (record === undefined) {
        record = { key, owner, since: now, expiresAt: now, holder: undefined, fingerprint, outcome: undefined }
        records.add(record)
      }
      if (record.owner !== owner) return Reply.taken
      if (record.outcome !== undefined) return Reply.accepted
      record.since = now
      record.holder = undefined
      record.fingerprint = fingerprint
      records.setOutcome(record, outcome, now + retention)
      return Reply.accepted
    }

    const apply = (operation: Operation, now: number): Reply => {
      if (operation._tag === "Claim") return claim(operation, now)
      if (operation._tag === "Confirm") return confirm(operation, now)
      const record = records.live(operation.key, now)
      if (record?.owner === operation.owner && record.outcome === undefined) records.delete(record)
      return Reply.accepted
    }

    const atNow = <A>(read: (now: number) => A): Effect.Effect<A> => Effect.map(clock.currentTimeMillis, read)

    return {
      isVolatile: true,
      execute: (operations) => {
        const now = clock.unsafeCurrentTimeMillis()
        records.sweep(now)
        return operations.map((operation) => apply(operation, now))
      },
      inspect: (key) =>
        atNow((now) => {
          const record = records.live(key, now)
          return record && toStored(record)
        }),
      list: ({ prefix, state }) =>
        atNow((now) => {
          const found: Array<StoredRecord> = []
          for (const record of records.byKey.values()) {
            const isWanted = state === undefined || state === stateOf(record)
            if (isWanted && record.expiresAt > now && record.key.startsWith(prefix)) found.push(toStored(record))
          }
          return { records: found }
        }),
      forget: (key, force) =>
        atNow((now) => {
          const record = records.live(key, now)
          if (record === undefined) return "absent"
          if (record.outcome === undefined && !force) return "inFlight"
          records.delete(record)
          return "forgotten"
        })
    }
  })

const stateOf = (record: MemoryRecord): Storage.State => (record.outcome === undefined ? "inFlight" : "processed")

const toStored = (record: MemoryRecord): StoredRecord => {
  const { fingerprint, holder, key, outcome, since } = record
  const expiresAt = record.expiresAt === Infinity ? undefined : record.expiresAt
  return { key, state: stateOf(record), since, expiresAt, holder, fingerprint, outcome }
}
