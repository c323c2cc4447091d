import { expect, it } from "@effect/vitest"
import { Cause, Duration, Effect, Schema } from "effect"
import {
  ClaimLost,
  InFlight,
  InvalidKey,
  isIdempotencyError,
  isRetryable,
  KeyReused,
  ResultUnavailable,
  StorageError,
  withIdempotency
} from "effect-idempotency"
import { inspect } from "node:util"
import { job, numbered } from "./support/handlers.js"
import { onTestClock } from "./support/scenario.js"

const key = "idempotency:effect:job:k"
const errors = [
  [new InFlight({ key, retryAfter: Duration.seconds(2) }), false, "retry"],
  [new StorageError({ key, operation: "claim", detail: "down" }), false, "retry"],
  [new StorageError({ key, operation: "commit", detail: "down" }), true, "retry"],
  [new ClaimLost({ key, reason: "taken" }), true, "retry"],
  [new KeyReused({ key }), false, "dead-letter"],
  [new ResultUnavailable({ key, reason: "notStored" }), false, "ack"],
  [new ResultUnavailable({ key, reason: "unreadable" }), false, "dead-letter"],
  [new InvalidKey({ key, part: "key", problem: "holds a NUL" }), false, "dead-letter"]
] as const

it.each(errors)(
  "an error says what happened and what to do, also after a trip as JSON (%#)",
  (error, handlerRan, next) => {
    const Wire = Schema.parseJson(
      Schema.Union(InFlight, StorageError, ClaimLost, KeyReused, ResultUnavailable, InvalidKey)
    )
    for (const each of [error, Schema.decodeSync(Wire)(Schema.encodeSync(Wire)(error))]) {
      expect(each).toMatchObject({ _tag: error._tag, key, handlerRan, next })
      expect(each.message).toContain(key)
      expect([isIdempotencyError(each), isRetryable(each)]).toEqual([true, next === "retry"])
    }
  }
)

it("a handler's own errors are not the guard's", () => {
  for (const error of [undefined, null, "InFlight", new Error("x"), { _tag: "InFlight", next: "retry" }]) {
    expect([isIdempotencyError(error), isRetryable(error)]).toEqual([false, false])
  }
})

onTestClock("errors and logs hold no payload and no credential", function* ({ logs, tapped }) {
  const [a, secret] = [yield* tapped(), ["4242", "secret"].join("-")]
  const text = { ...job, success: Schema.String }
  const tooLarge = withIdempotency(Effect.succeed(secret), { ...text, key: "large", maxResultBytes: 2 })
  yield* a.run(withIdempotency(Effect.succeed(secret), { ...text, fingerprint: { card: secret } }))
  yield* a.run(withIdempotency(Effect.succeed(secret), { ...job, key: "unfit", success: Schema.UUID }))
  const failures = [
    yield* Effect.flip(a.run(withIdempotency(Effect.void, { ...job, fingerprint: [secret] }))),
    yield* Effect.flip(a.run(withIdempotency(Effect.succeed(1), numbered))),
    yield* Effect.flip(a.run(Effect.zipRight(tooLarge, tooLarge))),
    yield* Effect.flip(a.run(withIdempotency(Effect.void, { ...job, key: { card: secret } as never })))
  ]
  const driver = Object.assign(new Error("connection reset"), { command: { args: [secret] } })
  a.link.intercept = () => Effect.fail(new Error(`query with ${secret} failed`, { cause: driver }))
  failures.push(yield* Effect.flip(a.run(withIdempotency(Effect.void, job))))

  expect(failures.map(({ _tag }) => _tag)).toEqual([
    "KeyReused",
    "ResultUnavailable",
    "ResultUnavailable",
    "InvalidKey",
    "StorageError"
  ])
  const printed = failures.map((error) => [
    JSON.stringify(error),
    Cause.pretty(Cause.fail(error), { renderErrorCause: true })
  ])
  const everything = inspect([failures, printed, logs], { depth: null, customInspect: false, showHidden: false })
  expect(everything).toContain("connection reset")
  expect(everything).not.toContain(secret)
})
