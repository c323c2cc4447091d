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
import { toCount, toMillis } from "../../core/options.js"
import { inspect } from "../../Storage.js"
import { transaction } from "../../sql/Transactions.js"
import { type AnyHandler, guardMessages, keyReader } from "../../tiers/guardMessages.js"
import { type AnyMessage, decoder } from "./decode.js"
import { judge, oneLine, reasonOf } from "./judge.js"
import type { AnyOptions, Delivery, Former, Signal } from "./types.js"

/** What an adapter must do with a message. */
export type Verdict =
  | { readonly _tag: "Ack"; readonly message: AnyMessage; readonly skipped: boolean }
  /** Try again after `delay` milliseconds. Only if it `failed` does that use an attempt. */
  | { readonly _tag: "Later"; readonly delay: number; readonly failed: boolean; readonly reason: string }
  | { readonly _tag: "DeadLetter"; readonly reason: string }
  /** The handler has moved it, and ended with the error that tells the broker so. */
  | { readonly _tag: "Moved"; readonly error: Error }
  /** The Layer is closing: hand it back. */
  | { readonly _tag: "Unstarted" }

export type Turn = Verdict | { readonly _tag: "Outage"; readonly reason: string }

export type SignalOf = (error: unknown) => Signal | undefined

/** A handler with its options checked: everything about a consumer that is the same on every broker. */
export interface Handling {
  readonly from: string
  readonly concurrency: number
  readonly namespace: Namespace
  readonly keyOf: (message: unknown) => string | undefined
  /** With a `doom`, the message is dead-lettered for that reason where its handler would have run. */
  readonly turn: (
    delivery: Delivery,
    failures: number,
    attempts?: number,
    doom?: string
  ) => Effect.Effect<Turn, never, unknown>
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
export const makeHandling = (
  from: string,
  handler: AnyHandler,
  options: AnyOptions,
  signalOf: SignalOf = () => undefined
): Handling => {
  const { inbox, subscriber } = options
  // Either slip would quietly leave the handler's writes outside the marker's transaction.
  if (inbox !== undefined && typeof inbox !== "boolean") throw new TypeError("inbox must be true or false")
  if ("transaction" in options) throw new TypeError("A consumer takes inbox: true in place of transaction")
  const namespace = namespaceOf(inbox === true ? "inbox" : "queue", subscriber, "subscriber")
  const decode = decoder(options)
  const failure = codecOf("failure", options.failure)
  const usualAttempts = toCount("attempts", options.attempts ?? 15)
  const minBackoff = toMillis("minBackoff", options.minBackoff ?? "1 second")
  const maxBackoff = toMillis("maxBackoff", options.maxBackoff ?? Duration.millis(Math.max(minBackoff, 60_000)))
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
    // The Runner gives the grace itself: an interrupted guard could not report that its handler had finished.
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

  // A record that is older than the message belongs to an earlier message with the same former id.
  const underFormerId = (message: AnyMessage, { id, sentAt }: Former): Effect.Effect<AnyMessage, unknown, unknown> => {
    const key = readKey({ ...message, id })
    return Effect.map(inspect(typeof key === "string" ? key : undefined), (record) =>
      Option.exists(record, ({ since }) => (since?.getTime() ?? sentAt) >= sentAt) ? { ...message, id } : message
    )
  }

  const turn: Handling["turn"] = (delivery, failures, attempts = usualAttempts, doom) => {
    let message: AnyMessage | undefined

    const run = (decoded: Either.Either<AnyMessage, string>): Effect.Effect<Turn, unknown, unknown> => {
      if (Either.isLeft(decoded)) return deadLetter(delivery.plain.id, decoded.left)
      const { former, plain } = delivery
      message = decoded.right
      return former === undefined || message.id !== plain.id
        ? guard(message)
        : Effect.matchEffect(underFormerId(message, former), {
            onSuccess: guard,
            onFailure: (error) => Effect.succeed<Turn>({ _tag: "Outage", reason: String(error) })
          })
    }

    const guard = (read: AnyMessage): Effect.Effect<Turn, unknown, unknown> => {
      message = read
      const ack = (): Turn => ({ _tag: "Ack", message: read, skipped: !started.has(read) })
      return Effect.map(inTrace(`process ${from}`, read, (doom === undefined ? guarded : guardAlone)(read)), ack)
    }

    const recover = (cause: Cause.Cause<unknown>): Effect.Effect<Turn> => {
      const id = (message ?? delivery.plain).id
      if (doom !== undefined && Cause.squash(cause) === unfinished) return deadLetter(id, doom)
      const signal = [...Cause.failures(cause), ...Cause.defects(cause)]
        .map(signalOf)
        .find((each) => each !== undefined)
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
          return Effect.succeed({ _tag: "Outage", reason })
        case "Hopeless":
          return deadLetter(id, reason, cause)
      }
      const count = `Attempt ${failures + 1} of ${attempts} failed`
      if (failures + 1 >= attempts) return deadLetter(id, `${count}: ${reason}`, cause)
      const delay = Math.min(minBackoff * 2 ** failures, maxBackoff)
      return Effect.as(annotate(Effect.logWarning(count, cause), id), { _tag: "Later", delay, failed: true, reason })
    }

    return Effect.catchAllCause(
      Effect.suspend(() => Effect.flatMap(decode(delivery), run)),
      recover
    )
  }

  const concurrency = toCount("concurrency", options.concurrency ?? 8)
  return { from, concurrency, namespace, keyOf: guarded.keyOf, turn, deadLetter, annotate }
}
