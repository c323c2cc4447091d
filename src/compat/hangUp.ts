import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import { hasProperty } from "effect/Predicate"

/** Ends the `pg` client under a connection. Nothing else gets a silent or read-only connection out of the pool. */
export const hangUp = (connection: Connection): void =>
  void (connection as Connection & { readonly pg: { readonly end: () => Promise<void> } }).pg.end()

/** A failover can leave connections on a server that stays read-only, while new ones reach the primary. */
export const isReadOnly = ({ cause }: SqlError): boolean => hasProperty(cause, "code") && cause.code === "25006"

export const hangUpIfReadOnly = (connection: Connection, error: SqlError): Effect.Effect<void> =>
  isReadOnly(error) ? Effect.sync(() => hangUp(connection)) : Effect.void
