import * as Effect from "effect/Effect"
import type { StorageError } from "../core/Errors.js"
import type { Background } from "./Background.js"
import { type Deadlines, Pending } from "./Deadlines.js"
import { storageError } from "../core/failure.js"
import { Line } from "./Line.js"
import type { Reader } from "./SharedReads.js"

interface Answered {
  readonly _tag: "Answered"
  readonly value: unknown
}

class Question extends Pending<Answered> {
  readonly ask: Effect.Effect<Answered, unknown>
  isSent = false

  constructor(ask: Effect.Effect<unknown, unknown>, askedAt: number) {
    super(askedAt)
    this.ask = Effect.map(ask, (value) => ({ _tag: "Answered", value }))
  }
}

/** Runs `inspect`, `list` and `forget` a few at a time, so that a burst of them cannot crowd out the claims. */
export class Questions {
  readonly #background: Background
  readonly #deadlines: Deadlines
  readonly #line: Line<Answered, Question>
  #free: number
  #isSending = false

  constructor(background: Background, deadlines: Deadlines, concurrency: number) {
    this.#background = background
    this.#deadlines = deadlines
    this.#line = new Line(deadlines)
    this.#free = concurrency
  }

  /** Joins the line at once. Run the result uninterruptibly. */
  ask<A>(
    reader: Reader,
    operation: StorageError["operation"],
    key: string,
    ask: () => Effect.Effect<A, unknown>
  ): Effect.Effect<A, StorageError> {
    const question = (reader.pending = new Question(Effect.suspend(ask), this.#background.now()))
    const answered = Effect.unsafeMakeLatch()
    question.listen((answer) => {
      // Whatever has become of the caller, the question's place is free again.
      if (question.isSent) this.#free++
      if (answer._tag === "Answered") this.#line.heard(this.#background.now())
      answered.unsafeOpen()
      if (question.isSent) this.#send()
    })
    this.#line.join(question, question.askedAt)
    this.#send()
    return reader.restore(Effect.map(answered.await, () => question.answer!)).pipe(
      Effect.onInterrupt(() => Effect.sync(() => this.#deadlines.withdraw(question))),
      Effect.flatMap((answer) =>
        answer._tag === "Answered"
          ? Effect.succeed(answer.value as A)
          : Effect.fail(storageError(operation, key, answer.cause))
      )
    )
  }

  #send(): void {
    // A store in this process answers at once, which would recurse as deep as the line is long.
    if (this.#isSending) return
    this.#isSending = true
    while (this.#free > 0 && !this.#line.isEmpty) {
      const question = this.#line.take(this.#background.now())!
      this.#free--
      question.isSent = true
      this.#deadlines.run(question.ask, question)
    }
    this.#isSending = false
  }
}
