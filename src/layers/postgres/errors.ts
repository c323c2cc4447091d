import type { SqlError } from "@effect/sql/SqlError"

const codeOf = (error: SqlError): string => String((error.cause as { code?: unknown } | undefined)?.code)

/** A lock timeout, deadlock or serialization failure: nothing was written, and a moment later it can be. */
export const isContention = (error: SqlError): boolean => /^(55P03|40P01|40001)$/.test(codeOf(error))

/** Bad data, a constraint or a size limit: the fault of one operation, not of the server. */
export const isBadOperation = (error: SqlError): boolean => /^(22|23|54)/.test(codeOf(error))

/** A cancel request or `statement_timeout`. */
export const isCancellation = (error: SqlError): boolean => codeOf(error) === "57014"

/** It happens only above READ COMMITTED. */
export const isSerializationFailure = (error: SqlError): boolean => codeOf(error) === "40001"
