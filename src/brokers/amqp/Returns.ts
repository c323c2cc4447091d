import { createHash } from "node:crypto"

/** All that a return tells of its message: it carries no delivery tag. */
interface Routed {
  readonly exchange: string
  readonly routingKey: string
  readonly content: Buffer
}

/** A message that awaits its confirm, which comes after its return. */
export interface Watched {
  readonly message: Routed
  digest: string | undefined
  isReturned: boolean
}

const digestOf = ({ content, exchange, routingKey }: Routed): string =>
  createHash("sha256")
    .update(JSON.stringify([exchange, routingKey]))
    .update(content)
    .digest("base64")

/** Finds the unconfirmed messages that a return may mean. Each is hashed once at most, and only once a return comes. */
export class Returns {
  readonly #unhashed = new Set<Watched>()
  readonly #byDigest = new Map<string, Set<Watched>>()

  watch(message: Routed): Watched {
    const watched: Watched = { message, digest: undefined, isReturned: false }
    this.#unhashed.add(watched)
    return watched
  }

  unwatch(watched: Watched): void {
    if (watched.digest === undefined) return void this.#unhashed.delete(watched)
    const equals = this.#byDigest.get(watched.digest)
    if (equals?.delete(watched) === true && equals.size === 0) this.#byDigest.delete(watched.digest)
  }

  /** Marks every message that equals the returned one, since any of them may be it. */
  mark(returned: Routed): void {
    for (const watched of this.#unhashed) {
      const digest = (watched.digest = digestOf(watched.message))
      this.#byDigest.set(digest, (this.#byDigest.get(digest) ?? new Set<Watched>()).add(watched))
    }
    this.#unhashed.clear()
    const digest = digestOf(returned)
    for (const watched of this.#byDigest.get(digest) ?? []) watched.isReturned = true
    this.#byDigest.delete(digest)
  }
}
