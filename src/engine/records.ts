import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Stream from "effect/Stream"
import type { StoredRecord } from "../core/Backend.js"
import { type Records, toEntry } from "../core/Entry.js"
import { InFlight, type StorageError } from "../core/Errors.js"
import { storageError } from "../core/failure.js"
import { Pending } from "./Deadlines.js"
import type { Engine } from "./Engine.js"
import { Line } from "./Line.js"
import { type Reader, SharedReads } from "./SharedReads.js"

type Answered = { readonly _tag: "Answered"; readonly value: unknown }
type Work<A> = () => Effect.Effect<A, unknown>

class Question extends Pending<Answered> {
  readonly work: Effect.Effect<Answered, unknown>
  isSent = false

  constructor(askedAt: number, work: Work<unknown>) {
    super(askedAt)
    this.work = Effect.map(Effect.suspend(work), (value) => ({ _tag: "Answered", value }))
  }
}

// An entry holds its parsed result, and a store inside this process gives all its records in one page.
const entriesAtOnce = 64
const retryAfter = Duration.seconds(1)

/** Storage's `inspect`, `list` and `forget`. They run a few at a time, so that a burst cannot crowd out the claims. */
export const makeRecords = ({ backend, background, batcher, deadlines, leases }: Engine): Records => {
  const inspections = new SharedReads<StoredRecord | undefined, StorageError>((record) => record)
  const line = new Line<Answered, Question>(deadlines)
  let free = batcher.concurrency
  let isSending = false

  const send = (): void => {
    // A store in this process answers at once, which would recurse as deep as the line is long.
    if (isSending) return
    isSending = true
    for (; free > 0 && !line.isEmpty; free--) {
      const question = line.take(background.now())!
      question.isSent = true
      deadlines.run(question.work, question)
    }
    isSending = false
  }

  /** Joins the line at once. Run the result uninterruptibly. */
  const ask = <A>(reader: Reader, operation: StorageError["operation"], key: string, work: Work<A>) => {
    const question = (reader.pending = new Question(background.now(), work))
    const answered = Effect.unsafeMakeLatch()
    question.listen((answer) => {
      if (answer._tag === "Answered") line.heard(background.now())
      answered.unsafeOpen()
      if (!question.isSent) return
      // Whatever has become of the caller, the question's place is free again.
      free++
      send()
    })
    line.join(question, question.askedAt)
    send()
    return reader.restore(answered.await).pipe(
      Effect.onInterrupt(() => Effect.sync(() => deadlines.withdraw(question))),
      Effect.flatMap((): Effect.Effect<A, StorageError> => {
        const answer = question.answer!
        return answer._tag === "Failed" ? storageError(operation, key, answer.cause) : Effect.succeed(answer.value as A)
      })
    )
  }

  return {
    inspect: (key) =>
      Effect.uninterruptibleMask((restore) =>
        inspections.read(key, { restore }, (reader) => ask(reader, "inspect", key, () => backend.inspect(key)))
      ).pipe(Effect.map((record) => Option.map(Option.fromNullable(record), toEntry))),
    list: ({ prefix = "idempotency:", state } = {}) =>
      Stream.paginateEffect(undefined as string | undefined, (cursor) =>
        Effect.uninterruptibleMask((restore) =>
          ask({ restore }, "list", prefix, () => backend.list({ prefix, state, cursor }))
        ).pipe(Effect.map((page) => [page.records, Option.fromNullable(page.cursor)] as const))
      ).pipe(
        Stream.flatMap((records) => Stream.rechunk(Stream.fromIterable(records), entriesAtOnce)),
        Stream.filter((record) => state === undefined || record.state === state),
        Stream.map(toEntry)
      ),
    forget: Effect.fnUntraced(function* (key, { force = false } = {}) {
      const local = leases.get(key)
      const answer = yield* Effect.uninterruptibleMask((restore) =>
        ask({ restore }, "forget", key, () => backend.forget(key, force === true))
      )
      if (answer === "inFlight") return yield* new InFlight({ key, retryAfter, operation: "forget" })
      if (force === true) local?.stop("taken")
      return answer === "forgotten"
    })
  }
}
