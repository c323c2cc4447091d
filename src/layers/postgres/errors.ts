import type { SqlError } from "@effect/sql/SqlError"
import { withSqlState } from "../../compat/postgres.js"

/** A lock timeout, deadlock or serialization failure: nothing was written, and a moment later it can be. */
export const isContention = (error: SqlError): boolean => withSqlState(error, "55P03", "40P01", "40001") !== undefined

/** Bad data, a constraint or a size limit: the fault of one operation, not of the server. */
export const isBadOperation = (error: SqlError): boolean => withSqlState(error, "22", "23", "54") !== undefined

/** It happens only above READ COMMITTED. */
export const isSerializationFailure = (error: SqlError): boolean => withSqlState(error, "40001") !== undefined
