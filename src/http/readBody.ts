import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { Readable } from "node:stream"
import { Bytes } from "./Bytes.js"
import type { PlainRequest } from "./Exchange.js"
import { type Refusal, refusal } from "./problems.js"

const tooLarge = (limit: number): Refusal =>
  refusal("body-too-large", `A request with an Idempotency-Key may have a body of ${limit} bytes at most.`)

const brokeOff = "The body did not arrive whole, and the request did not run. Retry with the same key."
const incomplete = refusal("incomplete-body", brokeOff)

/** The request's body, or why it is refused. A refusal leaves the connection open, so that its response arrives. */
export const readBody = (request: PlainRequest, limit: number): Effect.Effect<Buffer | Refusal> => {
  const declared = Number(request.headers["content-length"]) || 0
  if (declared > limit) return Exit.succeed(tooLarge(limit))
  const body = request.body() ?? Buffer.alloc(0)
  if (Buffer.isBuffer(body)) return Exit.succeed(body.length > limit ? tooLarge(limit) : body)
  const bytes = new Bytes(declared)
  if (body instanceof Readable) return fromNode(body, bytes, limit)
  return Effect.promise(() => fromWeb(body, bytes, limit).catch(() => incomplete))
}

const fromNode = (source: Readable, bytes: Bytes, limit: number): Effect.Effect<Buffer | Refusal> =>
  Effect.async((resume) => {
    if (source.destroyed) return resume(Exit.succeed(incomplete))
    const onData = (chunk: Buffer): void => {
      if (bytes.length + chunk.length <= limit) bytes.add(chunk)
      else finish(tooLarge(limit))
    }
    const onEnd = (): void => finish(bytes.all)
    const onClose = (): void => finish(incomplete)
    // The rest of a refused body is read and discarded, as a client may not read the response until it has sent it all.
    const finish = (result: Buffer | Refusal): void => {
      source.off("data", onData).off("end", onEnd).off("close", onClose)
      resume(Exit.succeed(result))
    }
    source.on("data", onData).on("end", onEnd).on("close", onClose)
  })

const fromWeb = async (source: ReadableStream<Uint8Array>, bytes: Bytes, limit: number): Promise<Buffer | Refusal> => {
  // The stream may be one half of a cloned body, and cancelling that would wait for the other half.
  for await (const chunk of source.values({ preventCancel: true })) {
    if (bytes.length + chunk.length > limit) return tooLarge(limit)
    bytes.add(chunk)
  }
  return bytes.all
}
