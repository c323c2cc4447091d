// A client follows a redirect with its key, so the key's record belongs to the request at the new address. A retry starts
// at the old address again, and would pass for a reuse of the key. So the redirect gets a record of its own.
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { hash } from "node:crypto"
import type { StorageError } from "../core/Errors.js"
import type { AnyPolicy } from "../guard/policy.js"
import { guard } from "../Idempotency.js"
import * as Storage from "../Storage.js"
import { bodies } from "./Recording.js"
import { responseIn, type StoredResponse } from "./storedResponse.js"

/** A request's stored key and its fingerprint. */
interface Identity {
  readonly key: string
  readonly fingerprint: string
}

const keyOf = ({ fingerprint, key }: Identity): string =>
  bodies.key(hash("sha256", JSON.stringify([key, fingerprint]), "base64url")) as string

/** Stores the redirect that a request got. If that fails the client can still follow it, so the failure is only logged. */
export const storeRedirect = (
  request: Identity,
  redirect: StoredResponse,
  policy: AnyPolicy
): Effect.Effect<void, never, unknown> =>
  guard(
    () => ({
      namespace: bodies,
      policy: { ...policy, transaction: "outside" },
      key: keyOf(request),
      fingerprint: undefined
    }),
    Effect.succeed(redirect)
  ).pipe(
    Effect.catchAll((error) => Effect.logWarning("A redirect was not stored", error)),
    Effect.asVoid
  )

/** The redirect that an earlier attempt of a request got, if any. */
export const findRedirect = (
  request: Identity
): Effect.Effect<StoredResponse | undefined, StorageError, Storage.Storage> =>
  Effect.map(Storage.inspect(keyOf(request)), (found) => responseIn(Option.getOrUndefined(found)))
