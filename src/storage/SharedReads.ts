import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"

/** Whoever asks storage about a key. */
export interface Reader {
  /** Its latest request. */
  request?: { readonly isInLine: boolean } | undefined
  /** Gives a wait the caller's own interruptibility. */
  readonly restore: <A, E>(effect: Effect.Effect<A, E>) => Effect.Effect<A, E>
}

interface Read<A, E> {
  readonly reader: Reader
  /** Each is given the read's Exit, or nothing if that is of use to the reader alone. */
  followers: Array<(exit: Exit.Exit<A, E> | undefined) => void> | undefined
}

/**
 * Lets callers that ask about one key share a read. They join only one that is still in line, since the answer to one
 * that has left may be out of date.
 */
export class SharedReads<A, E> {
  readonly #latest = new Map<string, Read<A, E>>()
  readonly #canShare: (answer: A) => boolean

  constructor(canShare: (answer: A) => boolean) {
    this.#canShare = canShare
  }

  /** Run it uninterruptibly. `ask` makes its request when it is called. */
  read(key: string, reader: Reader, ask: () => Effect.Effect<A, E>): Effect.Effect<A, E> {
    const other = this.#latest.size === 0 ? undefined : this.#latest.get(key)
    if (other?.reader.request?.isInLine !== true) return this.#lead(key, reader, ask())
    const ended = Effect.async<Exit.Exit<A, E> | undefined>((resume) => {
      // This fiber may have yielded since it looked.
      if (this.#latest.get(key) !== other) return resume(Exit.succeed(undefined))
      other.followers ??= []
      other.followers.push((exit) => resume(Exit.succeed(exit)))
    })
    return Effect.flatMap(reader.restore(ended), (exit) => exit ?? this.read(key, reader, ask))
  }

  #lead(key: string, reader: Reader, asked: Effect.Effect<A, E>): Effect.Effect<A, E> {
    if (reader.request?.isInLine !== true) return asked
    const read: Read<A, E> = { reader, followers: undefined }
    this.#latest.set(key, read)
    return Effect.matchCauseEffect(asked, {
      onSuccess: (answer) => this.#end(key, read, Exit.succeed(answer), this.#canShare(answer)),
      onFailure: (cause) => this.#end(key, read, Exit.failCause(cause), Cause.isFailType(cause))
    })
  }

  #end(key: string, read: Read<A, E>, exit: Exit.Exit<A, E>, canShare: boolean): Exit.Exit<A, E> {
    if (this.#latest.get(key) === read) this.#latest.delete(key)
    if (read.followers !== undefined) for (const tell of read.followers) tell(canShare ? exit : undefined)
    return exit
  }
}
