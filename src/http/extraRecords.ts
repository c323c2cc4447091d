// What has no room in a request's own record gets a record of its own: a streamed body, and a redirect.
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { hash, randomUUID } from "node:crypto"
import type { StorageError } from "../core/Errors.js"
import { type Namespace, namespaceOf } from "../guard/Namespace.js"
import type { AnyPolicy } from "../guard/policy.js"
import { guard } from "../Idempotency.js"
import * as Storage from "../Storage.js"
import { Bytes } from "./Bytes.js"
import type { AppEffect, ByteStream, Identity } from "./Exchange.js"
import { StoredBody, storeBody, StoredResponse, valueIn } from "./storedResponse.js"

/** Every application keeps these records under one name. */
export const extraRecords: Namespace = namespaceOf("http", "body")

type Lookup<A> = Effect.Effect<A | undefined, StorageError, Storage.Storage>

const keyOf = (id: string): string => extraRecords.key(id) as string

const find = (id: string): Lookup<Storage.Entry> => Effect.map(Storage.inspect(keyOf(id)), Option.getOrUndefined)

const save = (id: string, given: AnyPolicy, content: AppEffect<unknown>): AppEffect<unknown> => {
  const policy = { ...given, transaction: "outside" } as const
  return guard(() => ({ namespace: extraRecords, policy, key: keyOf(id), fingerprint: undefined }), content)
}

// A client follows a redirect with its key, so the key's record will belong to the request at the new address. A retry
// starts at the old address again, and would pass for a reuse of the key. So the redirect gets a record of its own.
const idOf = ({ fingerprint, key }: Identity): string => hash("sha256", JSON.stringify([key, fingerprint]), "base64url")

/** If this fails the client can still follow the redirect, so the failure is only logged. */
export const saveRedirect = (request: Identity, redirect: StoredResponse, policy: AnyPolicy): AppEffect<unknown> =>
  Effect.catchAll(save(idOf(request), policy, Effect.succeed(redirect)), (error) =>
    Effect.logWarning("A redirect was not stored", error)
  )

export const findRedirect = (request: Identity): Lookup<StoredResponse> =>
  Effect.map(find(idOf(request)), (entry) => valueIn(StoredResponse, entry))

/** A recorded body; or that it is still being recorded; or nothing, if it was not kept. */
export const findBody = (id: string): Lookup<StoredBody | "inFlight"> =>
  Effect.map(find(id), (entry) => (entry?.state === "inFlight" ? "inFlight" : valueIn(StoredBody, entry)))

/**
 * A streamed body on its way to its record. The request's key is confirmed before the first byte leaves, so a stream
 * that breaks, never ends or dies with its process cannot make the handler run again.
 */
export interface Recording {
  readonly id: string
  /** Starts to read the body. The first caller gets each chunk as it comes, from the stream that this gives. */
  readonly start: Effect.Effect<ByteStream, never, Scope.Scope>
  readonly abandon: () => void
}

const notStored =
  "A streamed response was not stored: it broke off, passed maxResultBytes or maxRun, or storage failed. Retries get 410"

/**
 * Claims the body's record, so that from the request's confirm onwards a retry can tell "not yet" from "never".
 * `declared` is the response's `Content-Length`, or infinite.
 */
export const record = (source: ByteStream, declared: number, limit: number, policy: AnyPolicy): AppEffect<Recording> =>
  Effect.gen(function* () {
    const id = randomUUID()
    const whole = yield* Deferred.make<StoredBody, void>()
    const claimed = yield* Effect.makeLatch()
    let bytes: Bytes | undefined = new Bytes()
    const finish = (isComplete: boolean): void => {
      if (bytes === undefined) return
      const body = isComplete ? Exit.succeed(storeBody(bytes.all.subarray(0, declared))) : Exit.fail(undefined)
      bytes = undefined
      Deferred.unsafeDone(whole, body)
    }
    const abandon = (): void => finish(false)

    const bodyPolicy = { ...policy, success: StoredBody, failure: undefined }
    const saving = yield* save(id, bodyPolicy, Effect.zipRight(claimed.open, whole)).pipe(
      Effect.tapError(() => Effect.logWarning(notStored)),
      Effect.exit,
      Effect.tap(abandon),
      Effect.zipRight(claimed.open),
      Effect.uninterruptible,
      Effect.forkDaemon
    )
    yield* claimed.await
    const settled = Fiber.await(saving)

    const start = Effect.gen(function* () {
      const outgoing = yield* Mailbox.make<Uint8Array, unknown>()
      const taken = yield* Effect.makeLatch()
      // While the body is recorded, reading does not wait for the client, who may be gone. Then it keeps the client's pace.
      const pass = (chunk: Uint8Array): Effect.Effect<unknown> => {
        if (bytes !== undefined && bytes.length + chunk.length > limit) abandon()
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
      // Finalizers run last to first. So after a hang-up, the reader and the handler's resources last until the record is settled.
      yield* Effect.addFinalizer(() => settled)
      return Stream.mapChunksEffect(Mailbox.toStream(outgoing), (chunks) => Effect.as(taken.open, chunks))
    })
    return { id, start, abandon }
  })
