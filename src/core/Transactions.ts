import type * as Effect from "effect/Effect"
import type { Backend, Claim, Reply } from "./Backend.js"
import type { OpenTransaction } from "./Lease.js"

/** A store that can also keep markers in the handler's own transaction. */
export interface TransactionalBackend extends Backend {
  /** Takes a connection out of the application's pool. */
  readonly reserve: Effect.Effect<Reserved, unknown>
  /** A claim that only reads the key's record. */
  readonly readOf: (key: string) => Claim
}

export const isTransactional = (backend: Backend): backend is TransactionalBackend =>
  "reserve" in backend && "readOf" in backend

/** A connection out of the pool. Use exactly one of the two. */
export interface Reserved {
  /**
   * With `isUndoable`, the handler's writes can later be undone while the claims stay. An opening that takes many
   * statements reports its progress.
   */
  readonly begin: (
    claims: ReadonlyArray<Claim>,
    isUndoable: boolean,
    onProgress: () => void
  ) => Effect.Effect<Session, unknown>
  readonly giveBack: Effect.Effect<void>
}

/** An open transaction that has tried to claim some keys. It ends with `commit` or `rollback`, whichever way they go. */
export interface Session extends Omit<OpenTransaction, "inTheWay"> {
  readonly _tag: "Session"
  readonly replies: ReadonlyArray<Reply>
  readonly commit: (
    keys: ReadonlyArray<string>,
    ending: { readonly outcome: string; readonly retention: number; readonly undoWrites: boolean }
  ) => Effect.Effect<void, unknown>
  readonly rollback: Effect.Effect<void, unknown>
}
