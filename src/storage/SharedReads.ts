import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"

interface Read<A, E> {
  readonly number: number
  /** Each is given the read's Exit, or nothing if that is of use to the reader alone. */
  followers: Array<(exit: Exit.Exit<A, E> | undefined) => void> | undefined
}

type Restore = <A, E>(effect: Effect.Effect<A, E>) => Effect.Effect<A, E>

/**
 * Lets callers that ask about one key at once share a read. A read that began before a caller came may be out of date,
 * so that caller takes the answer of the next. A burst of any size costs two reads.
 */
export class SharedReads<A, E> {
  readonly #underWay = new Map<string, Read<A, E>>()
  readonly #canShare: (answer: A) => boolean
  #begun = 0

  constructor(canShare: (answer: A) => boolean) {
    this.#canShare = canShare
  }

  /** Run it at once, uninterruptibly. `restore` gives the wait for another's read the caller's interruptibility. */
  read(key: string, restore: Restore, ask: () => Effect.Effect<A, E>, cameAfter = this.#begun): Effect.Effect<A, E> {
    const other = this.#underWay.size === 0 ? undefined : this.#underWay.get(key)
    if (other === undefined) return this.#lead(key, ask())
    const ended = Effect.async<Exit.Exit<A, E> | undefined>((resume) => {
      if (this.#underWay.get(key) !== other) return resume(Exit.succeed(undefined))
      other.followers ??= []
      other.followers.push((exit) => resume(Exit.succeed(exit)))
    })
    // A failure is shared even so: in an outage, no caller should wait out a second timeout.
    return Effect.flatMap(restore(ended), (exit) =>
      exit !== undefined && (Exit.isFailure(exit) || other.number > cameAfter)
        ? exit
        : this.read(key, restore, ask, cameAfter)
    )
  }

  #lead(key: string, asked: Effect.Effect<A, E>): Effect.Effect<A, E> {
    if (Exit.isExit(asked)) return asked
    const read: Read<A, E> = { number: ++this.#begun, followers: undefined }
    this.#underWay.set(key, read)
    return Effect.matchCauseEffect(asked, {
      onSuccess: (answer) => this.#end(key, read, Exit.succeed(answer), this.#canShare(answer)),
      onFailure: (cause) => this.#end(key, read, Exit.failCause(cause), Cause.isFailType(cause))
    })
  }

  #end(key: string, read: Read<A, E>, exit: Exit.Exit<A, E>, canShare: boolean): Exit.Exit<A, E> {
    this.#underWay.delete(key)
    if (read.followers !== undefined) for (const tell of read.followers) tell(canShare ? exit : undefined)
    return exit
  }
}
