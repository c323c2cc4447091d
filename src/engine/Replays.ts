import * as Effect from "effect/Effect"
import type { Claim, Processed } from "../core/Backend.js"
import { type Attempt, measured } from "./Attempt.js"
import { type Answer, Priority } from "./Batcher.js"
import { Deadlines, Pending } from "./Deadlines.js"
import type { Engine } from "./Engine.js"

// One stray duplicate starts no reads, and a few first runs end them.
const leadToRead = 2
const maxLead = 8
// In parts of the Layer's timeout. A read is only a short cut, so it is soon given up, and then left alone for a while.
const patience = 0.1
const pauseAfterFailure = 10

/**
 * Spares duplicates their transactions. They come in runs, as after a crash or a rewind, and a committed marker can be
 * read in a batch, with no connection of the handlers' pool. To a first run that read is a cost, so it is made only while
 * duplicates are in the lead.
 */
export class Replays {
  readonly #deadlines: Deadlines
  #lead = 0
  #pausedUntil = -Infinity

  constructor(
    private readonly engine: Engine,
    private readonly readOf: (key: string) => Claim
  ) {
    this.#deadlines = new Deadlines(engine.background, engine.deadlines.timeout * patience)
  }

  get areLikely(): boolean {
    return this.#lead >= leadToRead && this.engine.background.now() >= this.#pausedUntil
  }

  /** Takes note of whether a claim met a processed key. */
  note(wasProcessed: boolean): void {
    this.#lead = wasProcessed ? Math.min(maxLead, this.#lead + 1) : Math.max(0, this.#lead - 1)
  }

  /** The key's record, if it is processed. Anything else, a failure too, is for the transaction to find out. */
  find(attempt: Attempt, key: string): Effect.Effect<Processed | undefined> {
    const { background, deadlines } = this.engine
    const pending = this.#read(attempt, key)
    return Effect.map(attempt.restore(pending.await(Effect.succeed)), (reply) => {
      measured(attempt.request, reply, pending.latency)
      if (reply._tag === "Failed") this.#pausedUntil = background.now() + deadlines.timeout * pauseAfterFailure
      if (reply._tag !== "Processed") return undefined
      this.note(true)
      return reply
    })
  }

  close(): void {
    this.#deadlines.close()
  }

  #read(attempt: Attempt, key: string): Pending<Answer> {
    const { background, batcher } = this.engine
    const pending = new Pending<Answer>(background.now())
    this.#deadlines.watch(pending, pending.askedAt)
    const answer = (reply: Answer): void => this.#deadlines.answer(pending, reply, background.now())
    const asked = batcher.send(key, this.readOf(key), Priority.claim)
    if (asked._tag === "Dispatch") (attempt.pending = asked).listen(answer)
    else answer(asked)
    return pending
  }
}
