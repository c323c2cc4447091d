import type { HttpServerResponse } from "@effect/platform/HttpServerResponse"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { randomUUID } from "node:crypto"
import type { StorageError } from "../core/Errors.js"
import type { AnyPolicy } from "../guard/policy.js"
import { type Namespace, namespaceOf } from "../guard/Namespace.js"
import { guard } from "../Idempotency.js"
import * as Storage from "../Storage.js"
import { Bytes } from "./Bytes.js"
import { withStream } from "./plainBody.js"
import { StoredBody, storeBody } from "./storedResponse.js"

/**
 * A streamed body on its way to a record of its own. The request's key is confirmed before the first byte leaves, so a
 * stream that breaks, never ends or dies with its process cannot make the handler run again.
 */
export interface Recording {
  readonly id: string
  /** The response for the first caller, who gets each chunk as it comes. */
  readonly start: Effect.Effect<HttpServerResponse, never, Scope.Scope>
  readonly abandon: () => void
}

const notStored =
  "A streamed response was not stored: it broke off, passed maxResultBytes or maxRun, or storage failed. Retries get 410"

/** Where every application stores what has no room in a request's own record: streamed bodies and redirects. */
export const bodies: Namespace = namespaceOf("http", "body")

const keyOf = (id: string): string => bodies.key(id) as string

/** Claims the body's record, so that from the request's confirm onwards a retry can tell "not yet" from "never". */
export const record = (
  response: HttpServerResponse,
  source: Stream.Stream<Uint8Array, unknown>,
  policy: AnyPolicy,
  maxBytes: number
): Effect.Effect<Recording, never, Storage.Storage> =>
  Effect.gen(function* () {
    const id = randomUUID()
    const declared = Number(response.headers["content-length"] ?? Infinity)
    const whole = yield* Deferred.make<StoredBody, void>()
    const claimed = yield* Effect.makeLatch()
    let bytes: Bytes | undefined = new Bytes()
    const finish = (complete: boolean): void => {
      if (bytes === undefined) return
      Deferred.unsafeDone(
        whole,
        complete ? Exit.succeed(storeBody(bytes.all.subarray(0, declared))) : Exit.fail(void 0)
      )
      bytes = undefined
    }
    const abandon = (): void => finish(false)

    const request = {
      namespace: bodies,
      policy: { ...policy, success: StoredBody, failure: undefined, transaction: "outside" as const },
      key: keyOf(id),
      fingerprint: undefined
    }
    const claim = guard(() => request, Effect.zipRight(claimed.open, whole)) as Effect.Effect<
      unknown,
      unknown,
      Storage.Storage
    >
    const keeper = yield* claim.pipe(
      Effect.tapError(() => Effect.logWarning(notStored)),
      Effect.exit,
      Effect.tap(abandon),
      Effect.zipRight(claimed.open),
      Effect.uninterruptible,
      Effect.forkDaemon
    )
    yield* claimed.await
    const settled = Fiber.await(keeper)

    const start = Effect.gen(function* () {
      const outgoing = yield* Mailbox.make<Uint8Array, unknown>()
      const taken = yield* Effect.makeLatch()
      // While it records, the pump does not wait for the client, who may be gone. After that it keeps the client's pace.
      const pass = (chunk: Uint8Array): Effect.Effect<unknown> => {
        if (bytes !== undefined && bytes.length + chunk.length > maxBytes) abandon()
        if (bytes === undefined) return Effect.all([settled, taken.close, outgoing.offer(chunk), taken.await])
        bytes.add(chunk)
        if (bytes.length < declared) return outgoing.offer(chunk)
        // The client takes this chunk for the end, and may retry at once.
        finish(true)
        return Effect.zipRight(settled, outgoing.offer(chunk))
      }
      yield* Stream.runForEach(source, pass).pipe(
        Effect.interruptible,
        Effect.onExit((exit) => {
          finish(Exit.isSuccess(exit) && declared === Infinity)
          return Effect.zipRight(settled, outgoing.done(exit))
        }),
        Effect.exit,
        Effect.forkScoped
      )
      // This runs before the finalizers of the pump and the handler, so a hang-up leaves both at work.
      yield* Effect.addFinalizer(() => settled)
      const stream = Stream.mapChunksEffect(Mailbox.toStream(outgoing), (chunks) => Effect.as(taken.open, chunks))
      return withStream(response, stream)
    })
    return { id, start, abandon }
  })

const decodeBody = Schema.decodeUnknownOption(StoredBody)

/** A recorded body; or that it is still being recorded; or nothing, if it was not kept. */
export const recorded = (
  id: string
): Effect.Effect<StoredBody | "inFlight" | undefined, StorageError, Storage.Storage> =>
  Effect.map(Storage.inspect(keyOf(id)), (found) => {
    const entry = Option.getOrUndefined(found)
    if (entry?.state === "inFlight") return "inFlight"
    return entry?.outcome?._tag === "Success" ? Option.getOrUndefined(decodeBody(entry.outcome.value)) : undefined
  })
