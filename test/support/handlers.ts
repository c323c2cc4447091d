import { Cause, Effect, Exit, Schema } from "effect"
import { StorageError } from "effect-idempotency"

/** The options of the usual test call, and its stored key. */
export const job = { name: "job", key: "k" } as const
export const jobKey = "idempotency:effect:job:k"
/** The same, with the number of the run as its result. */
export const numbered = { ...job, success: Schema.Number } as const

export class Declined extends Schema.TaggedError<Declined>()("Declined", { code: Schema.String }) {}

/** A handler that counts its runs. `next` gives the number of the run, and `run` nothing. */
export const counter = () => {
  const next = Effect.sync(() => ++self.runs)
  const self: { runs: number; next: Effect.Effect<number>; run: Effect.Effect<void> } = {
    runs: 0,
    next,
    run: Effect.asVoid(next)
  }
  return self
}

/** `pass` stops a handler until `open`, or until the test ends. `reached` ends once a handler is there. */
export const gate = Effect.gen(function* () {
  const reached = yield* Effect.makeLatch()
  const opened = yield* Effect.acquireRelease(Effect.makeLatch(), (latch) => latch.open)
  const self = {
    interrupted: false,
    reached: reached.await,
    open: opened.open,
    pass: Effect.zipRight(reached.open, opened.await).pipe(
      Effect.onInterrupt(() => Effect.sync((): void => void (self.interrupted = true)))
    )
  }
  return self
})

/** The message of the defect that an Effect dies of. Any other end fails the test. */
export const defectOf = <A, E, R>(effect: Effect.Effect<A, E, R>) =>
  Effect.flatMap(Effect.exit(effect), (exit) =>
    Exit.isFailure(exit) && Cause.isDie(exit.cause)
      ? Effect.succeed((Cause.squash(exit.cause) as Error).message)
      : Effect.dieMessage(`Expected a defect, but got ${Exit.isSuccess(exit) ? "a success" : Cause.pretty(exit.cause)}`)
  )

export const range = (length: number) => Array.from({ length }, (_, index) => index)

export const together = <A, E, R>(length: number, call: (index: number) => Effect.Effect<A, E, R>) =>
  Effect.forEach(range(length), call, { concurrency: "unbounded" })

/** A claim that is answered later than its own lifetime is refused, which a slow machine does to a short one. */
export const untilClaimed = <A, E, R>(call: Effect.Effect<A, E, R>) =>
  Effect.retry(call, { while: (error) => error instanceof StorageError })
