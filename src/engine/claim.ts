import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Scope from "effect/Scope"
import { andThen, Suspended } from "../compat/andThen.js"
import type { StorageError } from "../core/Errors.js"
import { layerClosed, storageError } from "../core/failure.js"
import { type ClaimFunction, type ClaimRequest, type Found, isReuse } from "../core/Lease.js"
import { isTransactional } from "../core/Transactions.js"
import { Attempt, type Claimed } from "./Attempt.js"
import { claimKey } from "./ClaimLease.js"
import type { Engine } from "./Engine.js"
import { ActiveLease } from "./Leases.js"
import { SharedReads } from "./SharedReads.js"
import { makeTransactionalClaim } from "./TransactionLease.js"

/** Storage's `claim`. */
export const makeClaim = (engine: Engine): Effect.Effect<ClaimFunction, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { backend, background, leases, waiters } = engine
    const inTransaction = isTransactional(backend) ? yield* makeTransactionalClaim(engine, backend) : undefined
    const reads = new SharedReads<ActiveLease | Found, StorageError>((found) =>
      found._tag === "Lease" ? found.found() : found
    )

    const ask = (attempt: Attempt): Claimed => {
      const { key, transaction } = attempt.request
      if (leases.refuses(attempt.request)) return Exit.fail(storageError("claim", key ?? "", layerClosed))
      const local = key === undefined ? undefined : leases.get(key)
      if (local !== undefined) return Exit.succeed(local.found())
      return transaction === undefined ? claimKey(attempt, key!) : inTransaction!(attempt)
    }

    const tryOnce = (request: ClaimRequest): Claimed => {
      const { key } = request
      const attempt = new Attempt(engine, request)
      if (key !== undefined) return reads.read(key, attempt, ask)
      if (request.transaction !== undefined) return ask(attempt)
      const keyless = new ActiveLease(leases, request, background.now())
      leases.add(keyless)
      return Exit.succeed(keyless)
    }

    const claimOrWait = (request: ClaimRequest, waitingSince?: number): Claimed =>
      andThen(tryOnce(request), (found) => {
        if (found._tag === "Processed" && waitingSince !== undefined) waiters.wakeAll(request.key!)
        if (found._tag !== "Held" || request.batch !== undefined || isReuse(request.fingerprint, found)) {
          return Exit.succeed(found)
        }
        if (waitingSince === undefined) request.caller.metrics.inFlight(1)
        const now = background.now()
        const since = waitingSince ?? now
        if (now >= since + request.limits.wait) return Exit.succeed(found)
        const pause = request.caller.restore(waiters.pause(request.key!, now - since, request.limits.wait))
        return Effect.flatMap(pause, () => claimOrWait(request, since))
      })

    const claim: ClaimFunction = (request) => {
      // A transaction belongs to its own store, which may not be this one.
      const own = request.transaction?.claim ?? claim
      return own === claim ? new Suspended(() => claimOrWait(request)) : own(request)
    }
    return claim
  })
