import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Metric from "effect/Metric"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import * as Tracer from "effect/Tracer"
import { codecOf } from "../../guard/codec.js"
import { namespaceOf, type Namespace } from "../../guard/Namespace.js"
import { backoff } from "../../core/backoff.js"
import { toCount, toMillis } from "../../core/options.js"
import { inspect } from "../../Storage.js"
import { transaction } from "../../sql/Transactions.js"
import { type AnyHandler, guardMessages, keyReader } from "../../tiers/guardMessages.js"
import { type AnyMessage, decoder } from "./decode.js"
import { judge, oneLine, reasonOf } from "./judge.js"
import type { AnyOptions } from "./options.js"
import type { AnyDelivery, AnyTransport } from "./Transport.js"

/** What one try means for its message. */
export type Verdict =
  | { readonly _tag: "Ack"; readonly message: AnyMessage; readonly skipped: boolean }
  /** Try again after `delay` milliseconds. Only if it `failed` does that use an attempt. */
  | { readonly _tag: "Later"; readonly delay: number; readonly failed: boolean; readonly reason: string }
  | { readonly _tag: "DeadLetter"; readonly reason: string }
  /** The handler has moved it, and ended with the error that tells the broker so. */
  | { readonly _tag: "Moved"; readonly error: Error }
  /** Storage could not be asked. */
  | { readonly _tag: "Outage"; readonly reason: string }

export const outage = (error: unknown): Verdict => ({ _tag: "Outage", reason: String(error) })

export type Try<A = Verdict> = Effect.Effect<A, never, unknown>

/** A handler with its options checked. */
export interface Handling {
  readonly from: string
  readonly concurrency: number
  readonly namespace: Namespace
  readonly keyOf: (message: unknown) => string | undefined
  /** Decodes a message, and runs the guarded handler. With `giveUp`, it is dead-lettered for that reason in place of a run. */
  readonly tryOnce: (delivery: AnyDelivery, failures: number, giveUp?: string) => Try
  /** Logs and counts the decision to dead-letter a message. */
  readonly deadLetter: (id: string | undefined, reason: string, cause?: Cause.Cause<unknown>) => Effect.Effect<Verdict>
  readonly annotate: (log: Effect.Effect<void>) => Effect.Effect<void>
}

const deadLetters = Metric.counter("idempotency_dead_letters_total", {
  description: "Messages that a consumer gave up on",
  incremental: true
})

const traceparentFormat = /^(?!ff)[\da-f]{2}-(?!0{32})([\da-f]{32})-(?!0{16})([\da-f]{16})-([\da-f]{2})(?:-|$)/

const inTrace = <A, E, R>(name: string, message: AnyMessage, run: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> => {
  const [, traceId, spanId, flags = ""] = traceparentFormat.exec(message.traceparent ?? "") ?? []
  if (traceId === undefined || spanId === undefined) return run
  return Effect.withSpan(run, name, {
    kind: "consumer",
    parent: Tracer.externalSpan({ traceId, spanId, sampled: (Number.parseInt(flags, 16) & 1) === 1 }),
    attributes: message.id === undefined ? {} : { "messaging.message.id": message.id },
    captureStackTrace: false
  })
}

/** Bad options throw here, at start-up, rather than at the first message. */
export const makeHandling = (transport: AnyTransport, handler: AnyHandler, options: AnyOptions): Handling => {
  const { name: from, signalOf = () => undefined } = transport
  const spanName = `process ${from}`
  const { inbox, subscriber } = options
  // Either slip would quietly leave the handler's writes outside the marker's transaction.
  if (inbox !== undefined && typeof inbox !== "boolean") throw new TypeError("inbox must be true or false")
  if ("transaction" in options) throw new TypeError("A consumer takes inbox: true in place of transaction")
  const namespace = namespaceOf(inbox === true ? "inbox" : "queue", subscriber, "subscriber")
  const decode = decoder(options, from)
  const failure = codecOf("failure", options.failure)
  const usualAttempts = toCount("attempts", options.attempts ?? 15)
  const min = toMillis("minBackoff", options.minBackoff ?? "1 second")
  const max = toMillis("maxBackoff", options.maxBackoff ?? Duration.millis(Math.max(min, 60_000)))
  const counter = Metric.tagged(Metric.tagged(deadLetters, "tier", namespace.tier), "name", namespace.name)

  const started = new WeakSet<object>()
  const policy = {
    ...options,
    // However loose the Schema, a signal to the broker is never stored as the key's answer.
    failure: (options.failure as Schema.Schema<unknown> | undefined)?.pipe(
      Schema.filter((error) => signalOf(error) === undefined)
    ),
    transaction: inbox === true ? transaction : undefined,
    wait: options.wait ?? Duration.zero,
    // The consumer interrupts only after `grace`, because an interrupted guard could not report a finished handler.
    callerGivesGrace: true,
    unsafeDropInFlight: false
  }
  const guarded = guardMessages(namespace, (message) => (started.add(message as object), handler(message)), policy)
  const readKey = keyReader(namespace, policy)
  const unfinished = new Error("The message is neither processed nor in flight")
  const guardAlone = guardMessages(namespace, () => Effect.die(unfinished), policy)

  const annotate = (log: Effect.Effect<void>, id?: string): Effect.Effect<void> =>
    Effect.annotateLogs(log, id === undefined ? { subscriber, from } : { subscriber, from, id: id.slice(0, 1024) })

  const deadLetter: Handling["deadLetter"] = (id, reason, cause) =>
    annotate(Effect.logError(`Dead-lettering a message. ${reason}`, ...(cause === undefined ? [] : [cause])), id).pipe(
      Effect.zipRight(Metric.increment(counter)),
      Effect.as({ _tag: "DeadLetter", reason: oneLine(reason) })
    )

  const recover = (cause: Cause.Cause<unknown>, delivery: AnyDelivery, failures: number, message?: AnyMessage): Try => {
    const { id } = message ?? delivery
    const signal = [...Cause.failures(cause), ...Cause.defects(cause)].map(signalOf).find((each) => each !== undefined)
    if (signal?._tag === "Moved") return Effect.succeed({ _tag: "Moved", error: signal.error })
    if (signal?._tag === "GiveUp") return deadLetter(id, signal.error.message, cause)
    const reason = reasonOf(cause)
    const finding = message === undefined ? undefined : judge(cause, started.has(message), failure)
    switch (finding?._tag) {
      case "Processed":
        return Effect.succeed({ _tag: "Ack", message: message!, skipped: true })
      case "Blocked":
        return Effect.succeed({ _tag: "Later", delay: finding.delay, failed: false, reason })
      case "Outage":
        return Effect.succeed(outage(reason))
      case "Hopeless":
        return deadLetter(id, reason, cause)
    }
    const attempts = delivery.attempts ?? usualAttempts
    const count = `Attempt ${failures + 1} of ${attempts} failed`
    if (failures + 1 >= attempts) return deadLetter(id, `${count}: ${reason}`, cause)
    const delay = backoff({ min, max }, failures)
    return Effect.as(annotate(Effect.logWarning(count, cause), id), { _tag: "Later", delay, failed: true, reason })
  }

  const tryOnce: Handling["tryOnce"] = (delivery, failures, giveUp) => {
    let message: AnyMessage | undefined

    const guard = (read: AnyMessage): Effect.Effect<Verdict, unknown, unknown> => {
      message = read
      const run = inTrace(spanName, read, (giveUp === undefined ? guarded : guardAlone)(read))
      return Effect.map(run, () => ({ _tag: "Ack", message: read, skipped: !started.has(read) }))
    }

    const onDecoded = (decoded: Either.Either<AnyMessage, string>): Effect.Effect<Verdict, unknown, unknown> => {
      if (Either.isLeft(decoded)) return deadLetter(delivery.id, decoded.left)
      const [read, { former }] = [(message = decoded.right), delivery]
      if (former === undefined || read.id !== delivery.id) return guard(read)
      const renamed = { ...read, id: former.id }
      const key = readKey(renamed)
      return Effect.matchEffect(inspect(typeof key === "string" ? key : undefined), {
        // A record that is older than the message belongs to an earlier message with the same former id.
        onSuccess: (record) =>
          guard(Option.exists(record, ({ since }) => (since?.getTime() ?? Infinity) >= former.sentAt) ? renamed : read),
        onFailure: (error) => Effect.succeed(outage(error))
      })
    }

    return Effect.catchAllCause(
      Effect.suspend(() => Effect.flatMap(decode(delivery), onDecoded)),
      (cause) =>
        giveUp !== undefined && Cause.squash(cause) === unfinished
          ? deadLetter((message ?? delivery).id, giveUp)
          : recover(cause, delivery, failures, message)
    )
  }

  const concurrency = toCount("concurrency", options.concurrency ?? 8)
  return { from, concurrency, namespace, keyOf: guarded.keyOf, tryOnce, deadLetter, annotate }
}
