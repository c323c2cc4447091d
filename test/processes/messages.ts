export const operationName = "work"

export const messageId = (index: number) => `m-${index}`

export const messageIds = (count: number) => Array.from({ length: count }, (_, index) => messageId(index))

export const keyOf = (id: string) => `idempotency:effect:${operationName}:${id}`
