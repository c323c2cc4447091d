// The platform's request can be read only once, and has no way to give it another body. So this replaces its readers.
import { MaxBodySize } from "@effect/platform/HttpIncomingMessage"
import { RequestError } from "@effect/platform/HttpServerError"
import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Multipart from "@effect/platform/Multipart"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import * as Stream from "effect/Stream"
import { Readable } from "node:stream"
import { parseMediaType, upToClosing } from "./multipart.js"

const kept = Symbol.for("effect-idempotency/body")

interface Kept {
  readonly bytes: Buffer
  readonly base: HttpServerRequest
  multipart?: HttpServerRequest["multipart"]
}

type Rereadable = HttpServerRequest & { [kept]: Kept }

// A limit that a route sets for itself still holds.
const read = <A>(request: Rereadable, convert: (bytes: Buffer) => A): Effect.Effect<A, RequestError> =>
  Effect.withFiberRuntime((fiber) => {
    const { bytes } = request[kept]
    const limit = Context.get(fiber.currentContext, MaxBodySize)
    return Option.isSome(limit) && bytes.length > limit.value
      ? Effect.fail(new RequestError({ request, reason: "Decode", description: "The body exceeds MaxBodySize" }))
      : Effect.succeed(convert(bytes))
  })

/** The parts of a whole multipart body. */
export const partsOf = (body: Buffer, contentType: string | undefined): HttpServerRequest["multipartStream"] => {
  const boundary = parseMediaType(contentType)?.params.get("boundary") ?? ""
  const parser = Multipart.makeChannel<never>({ "content-type": `multipart/form-data; boundary="${boundary}"` })
  const malformed = (cause: unknown): Multipart.MultipartError =>
    new Multipart.MultipartError({ reason: "Parse", cause })
  return Stream.flatMap(Effect.try({ try: () => upToClosing(body, boundary), catch: malformed }), (bytes) =>
    bytes.length === 0 ? Stream.empty : Stream.pipeThroughChannel(Stream.succeed(bytes), parser)
  )
}

// The platform derives `json` and `urlParamsBody` from `text`.
const readers: ThisType<Rereadable> & Partial<HttpServerRequest> = {
  get text() {
    // The web's reader drops a byte order mark, and Node's does not.
    return read(this, (bytes) => (this.source instanceof Readable ? bytes.toString() : new TextDecoder().decode(bytes)))
  },
  get arrayBuffer() {
    return read(this, (bytes) => new Uint8Array(bytes).buffer)
  },
  get stream() {
    return Stream.sync(() => Buffer.from(this[kept].bytes))
  },
  get multipartStream() {
    return partsOf(this[kept].bytes, this.headers["content-type"])
  },
  get multipart() {
    return (this[kept].multipart ??= Effect.runSync(Effect.cached(Multipart.toPersisted(this.multipartStream))))
  },
  modify(options) {
    const copy = this[kept].base.modify.call(this, options)
    keepBody(copy, this[kept].bytes)
    return copy
  }
}

const subclasses = new WeakMap<object, object>()

/**
 * Lets a request whose body has been read be read again, in every way and any number of times. It changes the request in
 * place: outer middleware holds the same object, and the server keeps its socket in fields that a wrapper would lack.
 */
export const keepBody = (request: HttpServerRequest, bytes: Buffer): void => {
  if (kept in request) return
  const base: HttpServerRequest = Object.getPrototypeOf(request)
  if (!subclasses.has(base)) subclasses.set(base, Object.create(base, Object.getOwnPropertyDescriptors(readers)))
  const rereadable: Rereadable = Object.setPrototypeOf(request, subclasses.get(base)!)
  rereadable[kept] = { bytes, base }
}

/**
 * Where a request's body can be had. The platform's own readers will not do: past their limit they reset the socket, so
 * that no response arrives, and they copy the whole body again for each chunk.
 */
export const bodyOf = (request: HttpServerRequest): Buffer | Readable | ReadableStream<Uint8Array> | undefined => {
  const source = request.source as Readable | Request
  if (source instanceof Readable) {
    if (!source.readableDidRead && !source.readableEnded) return source
  } else if (!source.bodyUsed) {
    // A clone, so that a handler can still pass the Request itself on.
    return source.clone().body ?? undefined
  }
  if (kept in request) return (request as Rereadable)[kept].bytes
  // A signature check, say, has read the body. What the platform cached comes at once; anything else would never come.
  const bytes = Effect.runSyncExit(request.arrayBuffer)
  if (Exit.isSuccess(bytes)) return Buffer.from(bytes.value)
  const text = Effect.runSyncExit(request.text)
  if (Exit.isSuccess(text)) return Buffer.from(text.value)
  throw new Error(
    "Something before the idempotency guard used up the request's body. Read it there as request.text or request.json, which keep it"
  )
}
