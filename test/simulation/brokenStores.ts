import { Effect } from "effect"
import { Storage } from "effect-idempotency"
import { repliesOf } from "../../src/testing/faults.js"

type Send = (operation: Storage.Operation) => Effect.Effect<Storage.Reply, unknown>

/** A sound store with some operations done otherwise; `undefined` leaves one alone. */
const changed =
  (change: (operation: Storage.Operation, send: Send, store: Storage.Backend) => ReturnType<Send> | undefined) =>
  (store: Storage.Backend): Storage.Backend => {
    const send: Send = (operation) =>
      Effect.suspend(() => Effect.map(repliesOf(store.execute([operation])), ([reply]) => reply!))
    return {
      ...store,
      execute: (operations) =>
        Effect.forEach(operations, (operation) => change(operation, send, store) ?? send(operation))
    }
  }

const overwrite = (operation: Storage.Operation, send: Send, store: Storage.Backend) =>
  Effect.zipRight(store.forget(operation.key, true), send(operation))

/** Mistakes that authors of a backend make. Both the contract suite and the simulation have to catch each. */
export const brokenStores = {
  "a claim reads, then writes": changed((operation, send, store) =>
    operation._tag === "Claim"
      ? Effect.flatMap(store.inspect(operation.key), (record) =>
          record === undefined ? Effect.delay(overwrite(operation, send, store), 1) : send(operation)
        )
      : undefined
  ),
  "a release does not check the owner": changed((operation, send, store) =>
    operation._tag === "Release" ? overwrite(operation, send, store) : undefined
  ),
  "a confirm does not check the owner": changed((operation, send, store) =>
    operation._tag === "Confirm" ? overwrite(operation, send, store) : undefined
  ),
  "a claim never lapses": changed((operation, send) =>
    operation._tag === "Claim" ? send({ ...operation, ttl: 1e12 }) : undefined
  ),
  "a processed key is kept for a second": changed((operation, send) =>
    operation._tag === "Confirm" ? send({ ...operation, retention: Math.min(operation.retention, 1000) }) : undefined
  ),
  "fingerprints are dropped": changed((operation, send) =>
    operation._tag === "Release" ? undefined : send({ ...operation, fingerprint: undefined })
  ),
  "an owner's second claim is refused, as by SET NX": changed((operation, send, store) =>
    operation._tag === "Claim"
      ? Effect.flatMap(store.inspect(operation.key), (record) =>
          send(record === undefined ? operation : { ...operation, owner: "nobody" })
        )
      : undefined
  ),
  "a release does nothing": changed(({ _tag }) =>
    _tag === "Release" ? Effect.succeed(Storage.Reply.accepted) : undefined
  )
}
