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
  readonly ask: Effect.Effect<unknown, unknown>

  constructor(ask: Effect.Effect<unknown, unknown>, askedAt: number) {
    super(askedAt)
    this.ask = ask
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
    const question = (reader.request = new Question(Effect.suspend(ask), this.#background.now()))
    this.#line.join(question, question.askedAt)
    this.#send()
    return reader.restore(question.await()).pipe(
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
      // A Pending of its own, so that the place is freed whatever becomes of the caller.
      const asked = this.#deadlines.start(
        Effect.map(question.ask, (value): Answered => ({ _tag: "Answered", value })),
        question.silentSince
      )
      asked.listen((answer) => {
        const now = this.#background.now()
        this.#free++
        if (answer._tag === "Answered") this.#line.heard(now)
        this.#deadlines.answer(question, answer, now)
        this.#send()
      })
    }
    this.#isSending = false
  }
}
