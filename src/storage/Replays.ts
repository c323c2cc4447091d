import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { Processed, Reply } from "./Backend.js"
import { Request } from "./Batcher.js"
import type { Claimant } from "./Hold.js"

// One stray duplicate starts no reads, and a few first runs end them.
const leadToRead = 2
const maxLead = 8

/**
 * Spares duplicates their transactions. They come in runs, as after a crash or a rewind, and a committed marker can be
 * read in a batch, with no connection of the handlers' pool. To a first run that read is a cost, so it is made only while
 * duplicates are in the lead.
 */
export class Replays {
  readonly #read: (key: string) => Reply | Request
  #lead = 0

  constructor(read: (key: string) => Reply | Request) {
    this.#read = read
  }

  get areLikely(): boolean {
    return this.#lead >= leadToRead
  }

  /** Takes note of whether a claim met a processed key. */
  note(wasProcessed: boolean): void {
    this.#lead = wasProcessed ? Math.min(maxLead, this.#lead + 1) : Math.max(0, this.#lead - 1)
  }

  /** The key's record, if it is processed. Anything else, a failure too, is for the transaction to find out. */
  find(claimant: Claimant, key: string): Effect.Effect<Processed | undefined> {
    const asked = this.#read(key)
    const answer = asked instanceof Request ? claimant.restore(asked.await()) : Exit.succeed(asked)
    return Effect.map(answer, (reply) => {
      if (asked instanceof Request) claimant.metrics.storageLatency(asked.latency)
      if (reply._tag === "Failed") this.#lead = 0
      if (reply._tag !== "Processed") return undefined
      this.note(true)
      return reply
    })
  }
}
