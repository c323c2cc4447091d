import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { Restore } from "../core/Lease.js"

/** Whoever asks storage about a key. */
export interface Reader {
  /** What it last asked. */
  pending?: { readonly isInLine: boolean } | undefined
  readonly restore: Restore
}

// A class, like `Attempt`: V8 may decide to allocate an object literal in the old heap, where it keeps whole calls alive.
class Read<A, E> {
  /** Each is given the read's Exit, or nothing if its reader left and they must ask again. */
  followers: Array<(exit: Exit.Exit<A, E> | undefined) => void> | undefined

  /** `reader` is unset once the read has ended. */
  constructor(public reader: Reader | undefined) {}
}

// How many ended reads may stay in the Map.
const slack = 256
// Each new read has a new timeout. So a caller whose readers keep leaving asks for itself, or it might never fail.
const maxLeft = 2

/**
 * Lets callers that ask about one key share a read. They join only one that is still in line, since the answer to one
 * that has left may be out of date.
 */
export class SharedReads<A, E> {
  /** Replaced rather than deleted from: V8 chains a churning Map's tables, which carries finished calls into the old heap. */
  #latest = new Map<string, Read<A, E>>()
  #unanswered = 0

  /** `share` turns the reader's answer into the one that the others get. */
  constructor(private readonly share: (answer: A) => A) {}

  /** Run it uninterruptibly. `ask` makes its request when it is called. */
  read<R extends Reader>(
    key: string,
    reader: R,
    ask: (reader: R) => Effect.Effect<A, E>,
    leftBy = 0
  ): Effect.Effect<A, E> {
    const other = this.#latest.size === 0 ? undefined : this.#latest.get(key)
    if (other?.reader?.pending?.isInLine !== true || leftBy >= maxLeft) return this.#lead(key, reader, ask(reader))
    const ended = Effect.async<Exit.Exit<A, E> | undefined>((resume) => {
      // This fiber may have yielded since it looked.
      if (other.reader === undefined) return resume(Exit.succeed(undefined))
      other.followers ??= []
      other.followers.push((exit) => resume(Exit.succeed(exit)))
    })
    return Effect.flatMap(reader.restore(ended), (exit) => exit ?? this.read(key, reader, ask, leftBy + 1))
  }

  #lead(key: string, reader: Reader, asked: Effect.Effect<A, E>): Effect.Effect<A, E> {
    if (reader.pending?.isInLine !== true) return asked
    const read = new Read<A, E>(reader)
    this.#latest.set(key, read)
    this.#unanswered++
    return Effect.matchCauseEffect(asked, {
      onSuccess: (answer) => this.#end(read, Exit.succeed(answer)),
      onFailure: (cause) => this.#end(read, Exit.failCause(cause))
    })
  }

  #end(read: Read<A, E>, exit: Exit.Exit<A, E>): Exit.Exit<A, E> {
    read.reader = undefined
    if (this.#latest.size > 4 * --this.#unanswered + slack) {
      const live = new Map<string, Read<A, E>>()
      this.#latest.forEach((each, key) => each.reader !== undefined && live.set(key, each))
      this.#latest = live
    }
    if (read.followers === undefined) return exit
    const shared = Exit.isSuccess(exit) || Cause.isFailType(exit.cause) ? Exit.map(exit, this.share) : undefined
    // The newest leads the next read. Callers time out oldest first, and a reader that leaves wakes all the others.
    if (shared === undefined) read.followers.reverse()
    for (const tell of read.followers) tell(shared)
    read.followers = undefined
    return exit
  }
}
