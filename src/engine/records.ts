import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Stream from "effect/Stream"
import { type Entry, type Filter, toEntry } from "../core/Entry.js"
import { InFlight, type StorageError } from "../core/Errors.js"
import type { Engine } from "./Engine.js"

// An entry holds its parsed result, and a store inside this process gives all its records in one page.
const entriesAtOnce = 64

export const inspect = (engine: Engine, key: string): Effect.Effect<Option.Option<Entry>, StorageError> =>
  Effect.uninterruptibleMask((restore) => {
    const { backend, inspections, questions } = engine
    const reader = { restore }
    return inspections.read(key, reader, () => questions.ask(reader, "inspect", key, () => backend.inspect(key)))
  }).pipe(Effect.map((record) => Option.map(Option.fromNullable(record), toEntry)))

export const list = (engine: Engine, { prefix = "idempotency:", state }: Filter): Stream.Stream<Entry, StorageError> =>
  Stream.paginateEffect(undefined as string | undefined, (cursor) =>
    Effect.uninterruptibleMask((restore) =>
      engine.questions.ask({ restore }, "list", prefix, () => engine.backend.list({ prefix, state, cursor }))
    ).pipe(
      Effect.map((page) => {
        const records = page.records.filter((record) => state === undefined || record.state === state)
        return [records, Option.fromNullable(page.cursor)] as const
      })
    )
  ).pipe(
    Stream.flatMap((records) => Stream.rechunk(Stream.fromIterable(records), entriesAtOnce)),
    Stream.map(toEntry)
  )

export const forget = (engine: Engine, key: string, force: boolean): Effect.Effect<boolean, InFlight | StorageError> =>
  Effect.gen(function* () {
    const local = engine.leases.get(key)
    const answer = yield* Effect.uninterruptibleMask((restore) =>
      engine.questions.ask({ restore }, "forget", key, () => engine.backend.forget(key, force))
    )
    if (answer === "inFlight") return yield* new InFlight({ key, retryAfter: Duration.seconds(1), operation: "forget" })
    if (force) local?.stop("taken")
    return answer === "forgotten"
  })
