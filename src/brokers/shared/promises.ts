/** Node fires a longer timer at once. */
export const longestTimer: number = 2 ** 31 - 1

/** How long a broker may take to answer while a Layer opens or closes. */
export const patience = 10_000

/** Rejects if `promise` has not settled in time. The work behind it goes on. */
export const within = <A>(millis: number, promise: Promise<A>): Promise<A> =>
  new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error(`no answer within ${millis} ms`)), Math.min(millis, longestTimer))
    promise.then(resolve, reject).finally(() => clearTimeout(timer))
  })

/** Gives a step of closing its chance. Whatever it leaves unsettled, the broker delivers again. */
export const bestEffort = (promise: Promise<unknown> | undefined): Promise<unknown> =>
  within(patience, promise ?? Promise.resolve()).catch(() => {})

/** Ends waits that a client would leave hanging. Unlike a race with one long-lived promise, it keeps none that ended. */
export class Lifeline {
  readonly #waiting = new Set<(error: unknown) => void>()
  #cut: { readonly error: unknown } | undefined

  /** Starts `work`, unless the line is cut, and rejects if it is cut meanwhile. */
  hold<A>(work: () => Promise<A>): Promise<A> {
    return new Promise((resolve, reject) => {
      if (this.#cut !== undefined) return reject(this.#cut.error)
      work()
        .then(resolve, reject)
        .finally(() => this.#waiting.delete(reject))
      this.#waiting.add(reject)
    })
  }

  /** Until it is mended, the first error stands. */
  cut(error: unknown): void {
    this.#cut ??= { error }
    for (const reject of this.#waiting) reject(error)
    this.#waiting.clear()
  }

  mend(): void {
    this.#cut = undefined
  }
}

/** Something opened on first use, and again after it failed to open or reported itself `lost`. */
export class Reopening<A> {
  readonly #open: (lost: () => void) => Promise<A>
  #current: Promise<A> | undefined
  #ended = false

  constructor(open: (lost: () => void) => Promise<A>) {
    this.#open = open
  }

  get(): Promise<A> {
    if (this.#ended) return Promise.reject(new Error("the Layer is closed"))
    if (this.#current !== undefined) return this.#current
    const lost = (): void => {
      if (this.#current === opening) this.#current = undefined
    }
    const opening: Promise<A> = this.#open(lost)
    opening.catch(lost)
    return (this.#current = opening)
  }

  /** Opens no more, and closes what is open or opening. */
  async end(close: (opened: A) => Promise<unknown>): Promise<void> {
    this.#ended = true
    await bestEffort(this.#current?.then(close))
  }
}
