import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { Readable } from "node:stream"
import { Bytes } from "./Bytes.js"
import { keptBody } from "./keepBody.js"
import type { Refusal } from "./Problem.js"

const tooLarge = (limit: number): Refusal => ({
  reason: "body-too-large",
  detail: `A request with an Idempotency-Key may have a body of ${limit} bytes at most.`
})

const incomplete: Refusal = {
  reason: "incomplete-body",
  detail: "The body did not arrive whole, and the request did not run. Retry with the same key."
}

/**
 * The request's body, or why it is refused. The platform's own readers will not do: past their limit they reset the
 * socket, so that no response arrives, and they copy the whole body again for each chunk.
 */
export const readBody = (request: HttpServerRequest, limit: number): Effect.Effect<Buffer | Refusal> => {
  const declared = Number(request.headers["content-length"]) || 0
  if (declared > limit) return Exit.succeed(tooLarge(limit))
  const source = request.source as Readable | Request
  if (source instanceof Readable) {
    if (!source.readableDidRead && !source.readableEnded) return fromNode(source, limit, declared)
  } else if (!source.bodyUsed) {
    return Effect.promise(() => fromWeb(source, limit, declared).catch(() => incomplete))
  }
  const body = keptBody(request) ?? readEarlier(request)
  if (body !== undefined) return Exit.succeed(body.length > limit ? tooLarge(limit) : body)
  return Effect.dieMessage(
    "Something before the idempotency guard used up the request's body. Read it there as request.text or request.json, which keep it"
  )
}

const fromNode = (source: Readable, limit: number, declared: number): Effect.Effect<Buffer | Refusal> =>
  Effect.async((resume) => {
    if (source.destroyed) return resume(Exit.succeed(incomplete))
    const bytes = new Bytes(declared)
    const onData = (chunk: Buffer): void => {
      if (bytes.length + chunk.length <= limit) bytes.add(chunk)
      else finish(tooLarge(limit))
    }
    const onEnd = (): void => finish(bytes.all)
    const onClose = (): void => finish(incomplete)
    // A refused body flows on into nothing, so that the client gets to read the response. No listener keeps its bytes.
    const finish = (result: Buffer | Refusal): void => {
      source.off("data", onData).off("end", onEnd).off("close", onClose)
      resume(Exit.succeed(result))
    }
    source.on("data", onData).on("end", onEnd).on("close", onClose)
  })

// From a clone, so that a handler can still pass the Request itself on.
const fromWeb = async (source: Request, limit: number, declared: number): Promise<Buffer | Refusal> => {
  const bytes = new Bytes(declared)
  // Cancelling one half of a cloned body would wait for the other.
  for await (const chunk of source.clone().body?.values({ preventCancel: true }) ?? []) {
    if (bytes.length + chunk.length > limit) return tooLarge(limit)
    bytes.add(chunk)
  }
  return bytes.all
}

// A signature check, say, has read the body. What the platform cached comes at once; anything else would never come.
const readEarlier = (request: HttpServerRequest): Buffer | undefined => {
  const bytes = Effect.runSyncExit(request.arrayBuffer)
  if (Exit.isSuccess(bytes)) return Buffer.from(bytes.value)
  const text = Effect.runSyncExit(request.text)
  return Exit.isSuccess(text) ? Buffer.from(text.value) : undefined
}
